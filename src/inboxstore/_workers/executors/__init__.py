"""The public worker classes, and the executors that call the handler on threads, in tasks or inline."""
