"""Bookkeeping for KV blocks, prompt scores, encoder entries and pixels."""
