"""Offline HTML reports, with their charts and 3D view."""
