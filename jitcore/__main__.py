"""`python -m jitcore`."""

from jitcore.cli import main

main()
