"""Attention and matrix paths, chosen by device and processor."""
