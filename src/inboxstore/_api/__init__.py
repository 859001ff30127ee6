"""The public blocking and asyncio stores, and the client for other processes."""
