"""`foveal drill`: break a server on purpose, and count what its streams lose."""
