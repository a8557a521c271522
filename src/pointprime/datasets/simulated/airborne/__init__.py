"""Simulated airborne LiDAR: terrain, buildings, vegetation and clutter under a grid of pulses."""
