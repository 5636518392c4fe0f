"""Records a release's interface and samples of what it stores, for later versions to be held to.

With the release installed: python tests/release/record.py > tests/release/COMMIT.json
"""

import base64
import inspect
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx
import typer.main

import jitcore
from jitcore.cli.app import app

VALUES = (np.arange(64, dtype=np.float32).reshape(2, 32) % 13 - 5) / 4
QUANTIZED = {
    "int8": {"axis": 0},
    "uint4": {"axis": 1, "block_size": 16},
    "float8_e4m3fn": {},
    "mxfp4": {},
    "nvfp4": {},
    "nf4": {"axis": 1, "block_size": 32},
}
SETTINGS = {
    "weights": "int4",
    "block_size": 64,
    "exclude": ["head*"],
    "input_shapes": {"x": [1, 64]},
    "overrides": {"w": {"weights": "int8", "block_size": 32, "scales": "float16"}},
}


def interface():
    """The parameters of everything public, each as `name` or `name=default`."""
    found = {}
    for name in jitcore.__all__:
        item = getattr(jitcore, name)
        members = inspect.getmembers(item) if inspect.isclass(item) else []
        if inspect.isclass(item) and issubclass(item, Exception):
            found[name] = " ".join(base.__name__ for base in item.__mro__)
            continue
        found[name] = parameters(item)
        found |= {f"{name}.{key}": parameters(value) for key, value in members if key[0] != "_"}
    return found


def parameters(item):
    if not callable(item):
        return ""
    words = []
    for each in inspect.signature(item).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = "..." if type(each.default) is object else repr(each.default).replace(" ", "")
        words.append(each.name if each.default is each.empty else f"{each.name}={default}")
    return " ".join(words)


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: " ".join(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        for name, command in commands.items()
    }


def layer():
    """A model of one MatMul, and samples for it."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n, 64] x) => (float[n, 64] y)'
        "{ y = MatMul(x, w) }"
    )
    weight, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model, {"x": x[:16]}


def report():
    model, data = layer()
    config = jitcore.Config(max_error=0.02)
    return jitcore.optimize(model, config=config, data=data, benchmark=True).report.to_dict()


def record():
    tensors = {name: jitcore.quantize(VALUES, name, **how) for name, how in QUANTIZED.items()}
    with tempfile.TemporaryDirectory() as folder:
        jitcore.save(path := Path(folder, "saved.safetensors"), {**tensors, "plain": VALUES})
        saved = path.read_bytes()
    config = jitcore.Config(**SETTINGS)
    return {
        "interface": interface(),
        "flags": flags(),
        "saved_tensors": base64.b64encode(saved).decode(),
        "pickled_tensors": base64.b64encode(pickle.dumps(tensors)).decode(),
        "dequantized": {
            name: " ".join(map(str, jitcore.dequantize(q).flat)) for name, q in tensors.items()
        },
        "pickled_config": base64.b64encode(pickle.dumps(config)).decode(),
        "config": config.to_dict(),
        "report": report(),
    }


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
