"""A request's text: conversations, the chat template, the tokenizer and grammars."""
