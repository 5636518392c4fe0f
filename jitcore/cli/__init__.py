"""The `jitcore` command. Each command imports what it needs, so that `--help` is quick."""

from jitcore.cli.app import main

__all__ = ["main"]
