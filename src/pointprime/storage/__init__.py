"""Output directories: their lock, and the manifest of the files that pointprime wrote."""
