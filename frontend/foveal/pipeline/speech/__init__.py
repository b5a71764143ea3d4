"""Transcribe a sound of any length with Whisper, one window after another."""
