"""The system calls and access control lists of Windows."""
