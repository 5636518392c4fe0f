"""Matching the inputs and outputs of two models whose interfaces may differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from jitcore.findings import Finding
from jitcore.findings.examine import CompareNote
from jitcore.samples.inputs import Dim, Feed, Input, is_float, model_inputs


class Pairing:
    """Which inputs and outputs of model B stand for those of model A."""

    def __init__(self, a: ir.Model, b: ir.Model) -> None:
        ours, theirs = ({spec.name: spec for spec in model_inputs(model)} for model in (a, b))
        left = [name for name, spec in ours.items() if spec.required or name in theirs]
        right = [name for name, spec in theirs.items() if spec.required or name in ours]
        names = _paired(left, right)
        self._inputs_in_b = {name: theirs[other] for name, other in names.items()}
        self.unfed = [name for name in right if name not in names.values()]
        """B's required inputs that A has nothing for."""
        self.inputs = _narrowed(list(ours.values()), self._inputs_in_b)
        """A's inputs, with the axes fixed that B fixes."""
        self.fixed_shapes = {
            spec.name: tuple(dim for dim in spec.dims if isinstance(dim, int))
            for spec in self.inputs
            if spec.dims and spec.dims != ours[spec.name].dims
            if all(isinstance(dim, int) for dim in spec.dims)
        }
        """Those of them that only B takes in one shape. Samples are cut to fit."""
        of_a, of_b = ([value.name or "" for value in model.graph.outputs] for model in (a, b))
        self.outputs = _paired(of_a, of_b)
        self.only_in_a = [name for name in of_a if name not in self.outputs]
        self.only_in_b = [name for name in of_b if name not in self.outputs.values()]

    def feed_for_b(self, feed: Feed) -> Feed:
        return {
            target.name: _in_type_of(target, feed[name])
            for name, target in self._inputs_in_b.items()
            if name in feed
        }

    def notes(self) -> Iterator[Finding]:
        """Where the two interfaces differ."""
        for spec in self.inputs:
            if (other := self._inputs_in_b.get(spec.name)) is None:
                if spec.required:
                    yield CompareNote.UNUSED_INPUT(name=spec.name)
                continue
            if other.name != spec.name:
                yield CompareNote.INPUT_BY_POSITION(a=spec.name, b=other.name)
            if other.dtype != spec.dtype:
                yield CompareNote.OTHER_TYPE(name=spec.name, a=spec.dtype, b=other.dtype)
        for ours, theirs in self.outputs.items():
            if ours != theirs:
                yield CompareNote.OUTPUT_BY_POSITION(a=ours, b=theirs)


def _paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """By name, and the rest in their order if both sides have as many left."""
    shared = set(ours) & set(theirs)
    left, right = ([name for name in side if name not in shared] for side in (ours, theirs))
    rest = dict(zip(left, right, strict=True)) if len(left) == len(right) else {}
    return {name: rest.get(name, name) for name in ours if name in shared or name in rest}


def _narrowed(inputs: list[Input], targets: dict[str, Input]) -> list[Input]:
    """Give A's dynamic axes the sizes that B fixes, wherever an axis of that name occurs."""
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
