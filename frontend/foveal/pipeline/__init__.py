"""The one path of a request: identify its media, plan them, render the prompt, and run it."""
