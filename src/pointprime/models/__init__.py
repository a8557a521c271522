"""Saved models: the file format, loading, and prediction on arrays."""
