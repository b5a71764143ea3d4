"""Read a media part's bytes from wherever the caller put them."""
