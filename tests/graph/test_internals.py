"""The private parts of onnx_ir that jitcore relies on."""

import re
from collections import UserDict
from pathlib import Path

import onnx_ir as ir
import pytest

import jitcore
from jitcore.graph.internals import replace_input, use_count

MOVED = "this release of onnx_ir has changed {}: adapt jitcore/graph/internals.py"
PRIVATE = {"_uses": ir.Value, "_add_usage": ir.Value, "_remove_usage": ir.Value, "_inputs": ir.Node}


def wide_node(width):
    a, b = ir.Value(name="a"), ir.Value(name="b")
    return ir.Node("", "Sum", [a] * width), a, b


@pytest.mark.parametrize(("name", "owner"), PRIVATE.items())
def test_the_attribute_is_still_there(name, owner):
    node, value, _ = wide_node(1)
    assert hasattr(node if owner is ir.Node else value, name), MOVED.format(name)


def test_attributes_are_still_a_user_dict():
    """`subgraphs_of` and `stored_tensors` read its `data`."""
    assert isinstance(wide_node(1)[0].attributes, UserDict)


@pytest.mark.parametrize("width", [3, 100])
@pytest.mark.parametrize("replace", [replace_input, ir.Node.replace_input_with])
def test_the_shortcuts_do_what_the_public_calls_do(replace, width):
    node, a, b = wide_node(width)
    replace(node, 1, b)
    replace(node, 2, None)
    assert node.inputs == (a, b, None, *[a] * (width - 3)), MOVED.format("a node's inputs")
    assert [index for _, index in a.uses()] == [0, *range(3, width)], MOVED.format("uses")
    assert list(b.uses()) == [(node, 1)], MOVED.format("uses")
    assert (use_count(a), use_count(b)) == (width - 2, 1), MOVED.format("uses")


def users_of(pattern):
    """The modules that import onnx_ir and match the pattern."""
    files = Path(jitcore.__file__).parent.rglob("*.py")
    texts = {path: path.read_text(encoding="utf-8") for path in files}
    return [p.name for p, text in texts.items() if "onnx_ir" in text and re.search(pattern, text)]


def test_only_one_module_keeps_anything_in_meta():
    assert users_of(r"\.meta\b") == ["extras.py"]


def test_no_other_module_reaches_into_a_node_or_a_value():
    assert users_of(r"\b(?:node|value|graph|model|tensor|ir|onnx_ir)\._[a-z]") == ["internals.py"]
