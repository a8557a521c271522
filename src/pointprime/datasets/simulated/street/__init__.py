"""Procedural streets, labelled with SemanticKITTI class codes."""
