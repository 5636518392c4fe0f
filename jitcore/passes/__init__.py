"""What the built-in passes do to a model: rewrite rules by topic, and weight compression."""


def __getattr__(name):  # type: ignore
    if name not in ("registry", "registered_passes"):
        raise AttributeError(name)
    from jitcore import optimizer

    return getattr(optimizer, name)
