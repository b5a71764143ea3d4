"""Run a step on the device."""
