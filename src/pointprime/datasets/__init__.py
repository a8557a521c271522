"""File discovery, class schemes, and the known datasets."""
