"""What every part uses: admission limits, the fork server, tasks, caches, metrics and traces."""
