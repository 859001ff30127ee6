"""The workers: a pool that starts entries and writes outcomes, and threads or tasks that run the handler."""
