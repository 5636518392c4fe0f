"""jitcore beside its peers: run `python -m bench` from a checkout."""
