"""Entry files and their in-memory index: names, codec, loader, closed index and hints."""
