"""Build the grammars for structured outputs and tool calls, and check that they compile."""
