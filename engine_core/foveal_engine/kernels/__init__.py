"""Attention and matrix paths, for each device."""
