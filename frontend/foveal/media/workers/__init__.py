"""The media workers: subprocesses that run the native decoders."""
