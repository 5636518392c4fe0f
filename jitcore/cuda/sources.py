"""The .cu files, and the types of their kernels' parameters.

CuPy passes arguments unchecked, so their types are read from the one place that declares them.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FOLDER = Path(__file__).parent / "kernels"
POINTER = np.dtype(np.uintp)
_SCALARS = {
    **{f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "bool": "?",
    "int": "i4",
    "float": "f4",
    "double": "f8",
}
_DECLARATION = re.compile(r"(?P<type>.+?)\s*\b(?P<name>\w+)(?:\[(?P<length>\d+)\])?", re.DOTALL)


class Source(NamedTuple):
    """The text of a .cu file, and of each file that it includes."""

    name: str
    text: str
    headers: tuple[tuple[str, str], ...]


@cache
def read(file: str) -> Source:
    """The source of this name in `FOLDER`."""
    text = (FOLDER / file).read_text(encoding="utf-8")
    headers: dict[str, str] = {}
    for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        header = read(name)
        headers |= {**dict(header.headers), name: header.text}
    return Source(file, text, tuple(headers.items()))


@cache
def parameters(source: Source, kernel: str) -> dict[str, np.dtype[Any]]:
    """The type of each parameter of `KERNEL kernel(...)`, by name.

    A parameter is a pointer, a number, or a struct of these and of arrays with a literal length.
    """
    code = re.sub(r"//.*", "", "\n".join([*(text for _, text in source.headers), source.text]))

    def declared(declarations: list[str]) -> dict[str, np.dtype[Any]]:
        found = {}
        for declaration in filter(None, map(str.strip, declarations)):
            if not (parts := _DECLARATION.fullmatch(declaration)):
                raise SyntaxError(f"{source.name}: cannot read the declaration {declaration!r}")
            dtype, length = type_of(parts["type"].removeprefix("const ")), parts["length"]
            found[parts["name"]] = np.dtype((dtype, int(length))) if length else dtype
        return found

    def type_of(name: str) -> np.dtype[Any]:
        if "*" in name:
            return POINTER
        if name in _SCALARS:
            return np.dtype(_SCALARS[name])
        if not (struct := re.search(rf"\bstruct {re.escape(name)} {{([^{{}}]*)}};", code)):
            raise SyntaxError(f"{source.name}: {name!r} is no pointer, number or plain struct")
        return np.dtype(list(declared(struct[1].split(";")).items()), align=True)

    if not (header := re.search(rf"\bKERNEL\s+{kernel}\(([^)]*)\)", code)):
        raise SyntaxError(f"{source.name} has no KERNEL {kernel}")
    return declared(header[1].split(","))
