"""The Python API: `LLM` and `AsyncLLM`, over the pipeline that the server uses."""
