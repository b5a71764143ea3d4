"""Turn a decoded picture or sound into the encoder's input."""
