"""What each family's units are, and how transformers' own tower encodes one."""
