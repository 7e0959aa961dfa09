"""The `fedling` command. Each command imports what it needs when it runs, so `--help` is instant."""

from .entry import main

__all__ = ["main"]
