"""The path of a request, and the start-up that puts it together."""
