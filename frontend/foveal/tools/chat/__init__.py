"""`foveal chat`: a conversation in the terminal."""
