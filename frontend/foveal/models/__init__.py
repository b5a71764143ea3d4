"""What the frontend knows of a model: its files, and its family's options and token layout."""
