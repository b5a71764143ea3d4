"""Bookkeeping for KV blocks, encoder entries and pixels. Free of torch."""
