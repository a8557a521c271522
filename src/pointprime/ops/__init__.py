"""Tensor operators on points, voxels and boxes. This package does no file I/O."""
