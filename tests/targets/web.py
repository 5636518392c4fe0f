"""onnxruntime-web in a Node process."""

import base64
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np


class WebError(Exception):
    """onnxruntime-web did not load or run a model."""


@contextmanager
def web_runtime():
    """Yield `run(model, feeds)`, which gives a list of outputs for each feed.

    Node finds the package by NODE_PATH, which `make test-wasm` sets.
    """
    assert "NODE_PATH" in os.environ, "run make test-wasm, which installs onnxruntime-web"
    command = ["node", Path(__file__).with_suffix(".cjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as node:

        def run(model, feeds, optimizations="all"):
            request = {
                "model": base64.b64encode(model.SerializeToString()).decode(),
                "feeds": [{name: _encode(array) for name, array in f.items()} for f in feeds],
                "graphOptimizationLevel": optimizations,
            }
            node.stdin.write(json.dumps(request).encode() + b"\n")
            node.stdin.flush()
            answer = json.loads(node.stdout.readline())
            if "error" in answer:
                raise WebError(answer["error"])
            return [[_decode(**tensor) for tensor in outputs] for outputs in answer["runs"]]

        yield run


def _encode(array):
    data = base64.b64encode(array.tobytes()).decode()
    return {"type": array.dtype.name, "dims": array.shape, "data": data}


def _decode(type, dims, data):
    return np.frombuffer(base64.b64decode(data), type).reshape(dims)
