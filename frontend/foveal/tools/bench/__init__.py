"""Benchmark OpenAI-compatible servers, on named workloads or under load."""
