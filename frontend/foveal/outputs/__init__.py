"""From token ids to what a caller reads."""
