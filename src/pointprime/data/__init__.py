"""Clouds in metres, samplers, crops, tiles, network inputs and augmentations."""
