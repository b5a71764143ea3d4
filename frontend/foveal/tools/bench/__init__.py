"""Measure OpenAI-compatible servers: on named workloads beside this machine's limits, or under load."""
