"""Flags as users type them, and config files as they write them."""

import json
from pathlib import Path

import numpy as np
import pytest

from jitcore import Config
from tests.traps.kit import rand


def test_any_letter_case(command):
    command.works("m.onnx --Preset MOBILE --weights INT4 --BLOCK_SIZE 16 -O 1 --report r.json")
    used = Config.from_dict(json.loads(Path("r.json").read_text())["config"])
    assert used == Config.preset("mobile", weights="int4", block_size=16, level=1)


@pytest.mark.parametrize(
    "text", ["1,3,8", "1x3X8", "(1, 3, 8)", "[1 3 8]", "1\N{MULTIPLICATION SIGN}3 x 8"]
)
def test_a_shape_may_be_text(text):
    assert Config(input_shapes={"x": text}).input_shapes == {"x": (1, 3, 8)}


def test_null_leaves_a_key_out():
    nulls = dict.fromkeys(["preset", "exclude", "overrides", "input_shapes", "skip", "weights"])
    assert Config.from_dict(nulls) == Config()


def test_a_budget_that_lacks_its_per_cent_sign_is_pointed_out(command):
    np.savez("s.npz", x=rand(8, 64))
    assert "write 5%" in command.works("m.onnx --data s.npz --max-error 5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skip fusion", "Did you mean 'operator_fusion'?"),
        ("--weights Q4", "Did you mean 'int4'?"),
        ("--input-shape x=-1,64", "a number for every axis"),
    ],
)
def test_a_near_miss_gets_a_suggestion(command, flags, message):
    assert message in command.refuses(f"m.onnx {flags}")


BAD_FILES = {
    "Did you mean 'level'?": b'\xef\xbb\xbf{"levl": 3}\r\n',
    "'level' is given twice": b'{"level": 3, "level": 0}',
    "'skip' is given twice": b'{"skip": [], "Skip": []}',
    "near: operator_fusion = False": b"level = 3\r\noperator_fusion = False\r\n",
    "dots in quotes": b'[overrides]\nfc.weight = "int4"',
    "save it as UTF-8": "# réglages\nlevel = 3".encode("cp1252"),
    "not valid JSON": b'{"exclude": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_mistake_in_a_config_file_is_named(command, message):
    Path("settings").write_bytes(BAD_FILES[message])
    assert message in command.refuses("m.onnx --config settings")
