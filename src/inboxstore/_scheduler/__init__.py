"""Selects the next entry to start, without I/O: run order, the ready queue, leases and suspensions."""
