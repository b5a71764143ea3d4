"""The engine core: a process that owns the device. Internal, and started as `python -m foveal_engine`."""
