import inspect
from functools import cached_property

import pytest

import jitcore


def members(cls):
    """The public methods and properties that jitcore defines for a class."""
    for base in cls.__mro__:
        if base.__module__.startswith("jitcore"):
            for name, member in vars(base).items():
                kinds = (property, cached_property, classmethod, staticmethod)
                if not name.startswith("_") and (callable(member) or isinstance(member, kinds)):
                    yield name


@pytest.mark.parametrize("name", jitcore.__all__)
def test_a_public_name_and_its_members_have_docstrings(name):
    value = getattr(jitcore, name)
    assert value.__doc__, name
    assert not value.__doc__.startswith(f"{name}("), "that is the signature that dataclass wrote"
    if inspect.isclass(value):
        assert [key for key in members(value) if not inspect.getdoc(getattr(value, key))] == []
