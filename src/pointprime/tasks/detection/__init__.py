"""3D object detection: a box for every object."""
