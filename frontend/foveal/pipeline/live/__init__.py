"""What a live connection keeps between its requests: a window of its conversation, and its last frame."""
