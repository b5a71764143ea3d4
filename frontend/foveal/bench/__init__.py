"""Measure an OpenAI-compatible server against the limits of this machine."""
