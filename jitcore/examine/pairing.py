"""Matching the inputs and outputs of two models whose interfaces may differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jitcore.verify.interface import Dim, Feed, Input, is_float


def paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """By name, and the rest in their order if both sides have as many left."""
    shared = set(ours) & set(theirs)
    left, right = ([name for name in side if name not in shared] for side in (ours, theirs))
    rest = dict(zip(left, right, strict=True)) if len(left) == len(right) else {}
    return {name: rest.get(name, name) for name in ours if name in shared or name in rest}


@dataclass(frozen=True)
class Bridge:
    """How a feed for model A becomes one for model B."""

    inputs: list[Input]
    """A's inputs, with the axes fixed that B fixes."""
    targets: dict[str, Input]
    """B's input for each of A's that has one."""
    unfed: list[str]
    """B's required inputs that A has nothing for."""

    def carry(self, feed: Feed) -> Feed:
        return {
            target.name: _in_type_of(target, feed[name])
            for name, target in self.targets.items()
            if name in feed
        }


def bridge(ours: list[Input], theirs: list[Input]) -> Bridge:
    by_name = {spec.name: spec for spec in theirs}
    names = {spec.name: spec.name for spec in ours if spec.name in by_name}
    left = [spec.name for spec in ours if spec.required and spec.name not in names]
    right = [spec.name for spec in theirs if spec.required and spec.name not in names]
    names |= paired(left, right)
    targets = {name: by_name[other] for name, other in names.items()}
    unfed = [name for name in right if name not in names.values()]
    return Bridge(_narrowed(ours, targets), targets, unfed)


def _narrowed(inputs: list[Input], targets: dict[str, Input]) -> list[Input]:
    sizes: dict[Dim, int] = {}
    narrowed = []
    for spec in inputs:
        theirs = targets[spec.name].dims if spec.name in targets else None
        dims = theirs if spec.dims is None else spec.dims
        if dims is not None and theirs is not None and len(dims) == len(theirs):
            pairs = list(zip(dims, theirs, strict=True))
            sizes |= {a: b for a, b in pairs if isinstance(a, str) and isinstance(b, int)}
            dims = tuple(
                b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs
            )
        narrowed.append((spec, dims))
    return [
        replace(spec, dims=dims and tuple(sizes.get(dim, dim) for dim in dims))
        for spec, dims in narrowed
    ]


def _in_type_of(target: Input, value: object) -> object:
    """Floats are rounded to B's type, and integers converted where they fit. B refuses the rest."""
    if not isinstance(value, np.ndarray) or target.dtype is None or value.dtype == target.dtype:
        return value
    if is_float(value.dtype) and is_float(target.dtype):
        with np.errstate(over="ignore"):
            return value.astype(target.dtype)
    if {value.dtype.kind, target.dtype.kind} <= set("biu"):
        converted = value.astype(target.dtype)
        return converted if np.array_equal(converted, value) else value
    return value
