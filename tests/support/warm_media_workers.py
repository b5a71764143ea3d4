"""The media workers' fork server for many checkpoints in turn. It imports what any family would preload."""

from transformers import AutoProcessor, WhisperFeatureExtractor  # noqa: F401

from foveal.media.workers.main import main

main()
