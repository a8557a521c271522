"""Labels from a file of points or polygons, matched to the points of clouds."""
