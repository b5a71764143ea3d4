"""Read images, clips and sounds, and turn them into the encoder's units."""
