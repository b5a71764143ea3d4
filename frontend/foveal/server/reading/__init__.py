"""What the protocols share in reading a request: its body, and the fields that they have in common."""
