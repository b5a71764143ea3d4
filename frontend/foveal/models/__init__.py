"""What the frontend knows about a model: its files, and its family's options and token layout."""
