"""`run()`: the main loop, the signal handlers and the exit of a worker process."""
