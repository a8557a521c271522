"""A LiDAR simulator that makes labelled synthetic scans, for the demo and the tests."""
