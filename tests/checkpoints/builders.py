"""Small checkpoints, written by the safetensors library."""

import json

import numpy as np
import safetensors.numpy

import jitcore
from jitcore.io.checkpoint_files import INDEX

LAYERS = 3


def rand(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def shard_name(number):
    return f"model-{number + 1:05}-of-{LAYERS:05}.safetensors"


def llama(folder, *, sharded=True, seed=0, dtype=np.float32, extra=None, **config):
    shards = [
        {
            f"model.layers.{n}.self_attn.q_proj.weight": rand(64, 64, seed=seed + n, dtype=dtype),
            f"model.layers.{n}.mlp.up_proj.weight": rand(96, 64, seed=seed + n + 9, dtype=dtype),
            f"model.layers.{n}.input_layernorm.weight": rand(64, dtype=dtype),
        }
        for n in range(LAYERS)
    ]
    shards[0] |= {"model.embed_tokens.weight": rand(50, 64, dtype=dtype), **(extra or {})}
    tensors = {name: array for shard in shards for name, array in shard.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    (folder / "tokenizer.json").write_text("{}")
    if not sharded:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        return tensors
    for number, shard in enumerate(shards):
        safetensors.numpy.save_file(shard, folder / shard_name(number))
    homes = {name: shard_name(n) for n, shard in enumerate(shards) for name in shard}
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return tensors


def compress(source, output, executor=None, progress=None, **settings):
    config = jitcore.Config(**{"weights": "int8", **settings})
    return jitcore.optimize(source, output, config=config, executor=executor, progress=progress)


def contents(folder, *, hidden=True):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path.is_file() and (hidden or not name.startswith("."))
    }
