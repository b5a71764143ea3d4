"""Where a prepared request runs."""
