"""Callers' uuids for media, in memory and in the store."""
