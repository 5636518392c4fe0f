"""`make demo`: shrink a published model to a quarter with the real command, and show its report."""

import argparse
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

REPO, FILENAME = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
HUB_PATIENCE_SECONDS = 10.0


def main(arguments: Sequence[str] | None = None) -> int:
    """Get a model, run `jitcore optimize` on it, and return that command's exit code."""
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path("build/demo"), help="default: %(default)s"
    )
    folder = parser.parse_args(arguments).folder
    program = shutil.which("jitcore", path=sysconfig.get_path("scripts"))
    if program is None:
        parser.error(f"the jitcore command is not installed for {sys.executable}; run make demo")
    source = obtain(folder)
    target = source.with_suffix(".mobile.onnx")
    command = ["optimize", str(source), "-o", str(target), "--preset", "mobile"]
    print(f"\n$ jitcore {shlex.join(command)}", flush=True)
    return subprocess.run([program, *command], check=False).returncode


def obtain(folder: Path) -> Path:
    """Put the published model in `folder`, or else a small network, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Getting {FILENAME} of {REPO} from the model hub.", flush=True)
    try:
        published = _download()
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        print(f"The model hub can't be reached: {cause}")
        print("Using a small convolutional network with random weights instead.")
        path = folder / "small.onnx"
        onnx.save(small_network(), path)
        return path
    return Path(shutil.copyfile(published, folder / "minilm.onnx"))


def _download() -> str:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(REPO, FILENAME)
    if isinstance(cached, str):
        return cached
    # The client retries for minutes, and no timeout of its own covers a name lookup that hangs.
    answer: Future[object] = Future()

    def ask() -> None:
        try:
            answer.set_result(hub.get_hf_file_metadata(hub.hf_hub_url(REPO, FILENAME)))
        except Exception as error:
            answer.set_exception(error)

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(HUB_PATIENCE_SECONDS)
    if not answer.done():
        raise TimeoutError(f"no answer in {HUB_PATIENCE_SECONDS:g} seconds")
    answer.result()
    return str(hub.hf_hub_download(REPO, FILENAME))


def small_network() -> onnx.ModelProto:
    """An image classifier as an exporter leaves it, with work in it for each of the five passes."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        small (float[batch, 3, 32, 32] image) => (float[batch, 100] logits) {
            conv1 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, filters1)
            norm1 = BatchNormalization(conv1, gain1, shift1, mean1, variance1)
            channels_last = Transpose<perm = [0, 2, 3, 1]>(norm1)
            channels_first = Transpose<perm = [0, 3, 1, 2]>(channels_last)
            active1 = Relu(channels_first)
            conv2 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(active1, filters2)
            norm2 = BatchNormalization(conv2, gain2, shift2, mean2, variance2)
            active2 = Relu(norm2)
            pooled = GlobalAveragePool(active2)
            flat = Flatten(pooled)
            features = Identity(flat)
            hidden_columns = Transpose(hidden_rows)
            hidden = MatMul(features, hidden_columns)
            active3 = Relu(hidden)
            logits = Gemm<transB = 1>(active3, head)
        }""")
    random = np.random.default_rng(0)
    shapes = {
        "filters1": (64, 3, 3, 3),
        "filters2": (256, 64, 3, 3),
        "hidden_rows": (1024, 256),
        "head": (100, 1024),
    }
    weights = {
        name: random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for name, shape in shapes.items()
    }
    for layer in "12":
        channels = shapes[f"filters{layer}"][0]
        for name, centre in {"gain": 1, "shift": 0, "mean": 0, "variance": 1}.items():
            weights[name + layer] = random.uniform(centre - 0.2, centre + 0.2, channels)
    model.graph.initializer.extend(
        numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()
    )
    return model


if __name__ == "__main__":
    sys.exit(main())
