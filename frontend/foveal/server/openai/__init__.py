"""OpenAI's routes, and vLLM's `/tokenize` beside them."""
