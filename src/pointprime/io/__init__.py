"""Readers and writers of file formats. They do not depend on the networks."""
