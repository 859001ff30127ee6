"""The data model: records, entries, envelopes and state transitions. No I/O."""
