"""Errors, argument checks, `Secret`, JSON, quoting, the clock, the logger and threads."""
