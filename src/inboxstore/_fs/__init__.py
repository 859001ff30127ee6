"""Private directories: permission checks, locks and durable file replacement."""
