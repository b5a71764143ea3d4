"""Logits processors, which rule out the tokens that a request's constraint forbids."""
