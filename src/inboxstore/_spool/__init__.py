"""The `incoming/` directory: its file names, the producer (`put`) and the consumer (ingestion)."""
