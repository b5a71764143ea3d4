"""From a media part to units: one file a stage."""
