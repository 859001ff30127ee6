"""The liveness and health of the workers: their lock, their status file and failure tracking."""
