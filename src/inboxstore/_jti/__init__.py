"""The jti store, which prevents token replay: its log format, operations, in-memory table and engine."""
