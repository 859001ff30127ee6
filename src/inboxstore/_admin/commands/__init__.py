"""The commands that change an inbox. Each is a `Command` subclass, whose `preview` is the dry run."""
