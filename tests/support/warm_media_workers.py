"""The media nursery for many checkpoints in turn. It imports what a family would have it preload."""

from transformers import AutoProcessor, WhisperFeatureExtractor  # noqa: F401

from foveal.media.workers.main import main

main()
