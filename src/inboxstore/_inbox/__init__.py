"""The inbox's engine, transaction, operations, queries, jobs and pruner."""
