"""`foveal run-batch`: answer a file of requests, or one question about many files."""
