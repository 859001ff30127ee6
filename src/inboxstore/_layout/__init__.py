"""The layout of a store's directory: its file names, and which store owns each file."""
