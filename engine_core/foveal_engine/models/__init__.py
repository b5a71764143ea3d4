"""Decoders and towers, one file each, and how a checkpoint is loaded into them."""
