"""`foveal watch`: ask one question again and again about a camera, a stream or a file."""
