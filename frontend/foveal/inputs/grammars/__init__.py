"""Turn what a caller wants of an answer into a grammar, and try it where it can do no harm."""
