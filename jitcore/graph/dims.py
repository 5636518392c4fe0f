"""Dimensions that are unknown until the model runs, and arithmetic on them.

A dimension is an int or a polynomial over atoms. An atom stands for a number that is never
negative, and two atoms are equal only where they are sure to have the same value.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias
from weakref import WeakValueDictionary

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = tuple[Dim, ...]

# A larger polynomial is slow to multiply out, and no rule could use it.
_MAX_FACTORS = 48


class _Atom:
    """Interned, so that comparing and hashing stay cheap however deeply atoms nest."""

    __slots__ = ("__weakref__", "key", "serial")
    _serials = itertools.count()

    def __init__(self, key: tuple[Hashable, ...]) -> None:
        self.key, self.serial = key, next(self._serials)


_Monomial: TypeAlias = tuple[_Atom, ...]
_ATOMS: WeakValueDictionary[tuple[Hashable, ...], _Atom] = WeakValueDictionary()
_by_serial = operator.attrgetter("serial")


class Expr:
    """A polynomial with integer coefficients that is not a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        total = Counter(self.terms)
        total.update(_terms(other))
        if len(total) > _MAX_FACTORS:
            raise OverflowError("a dimension is too intricate to follow")
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        total: Counter[_Monomial] = Counter()
        for (a, m), (b, n) in itertools.product(self.terms.items(), _terms(other).items()):
            total[tuple(sorted(a + b, key=_by_serial))] += m * n
        if sum(map(len, total)) > _MAX_FACTORS:
            raise OverflowError("a dimension is too intricate to follow")
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(factor), *(f"{atom.key[0]}{atom.serial}" for atom in monomial)])
            for monomial, factor in self.terms.items()
        )


def symbol(*key: Hashable) -> Expr:
    """The unknown, never negative number that `key` identifies."""
    return Expr({(_ATOMS.setdefault(key, _Atom(key)),): 1})


def fixed(dims: Sequence[Dim] | None) -> list[int] | None:
    """The dimensions as plain numbers, or None if any is symbolic."""
    numbers = [dim for dim in dims or () if isinstance(dim, int)]
    return numbers if dims is not None and len(numbers) == len(dims) else None


def never_negative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in _terms(dim).values())


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def exact_quotient(dividend: Dim, divisor: Dim) -> "Dim | None":
    """The polynomial that gives `dividend` when multiplied by `divisor`, if one is found."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((atoms, number),) = _terms(divisor).items()
    quotient = {}
    for monomial, factor in _terms(dividend).items():
        left = Counter(monomial)
        left.subtract(atoms)
        if factor % number or min(left.values(), default=0) < 0:
            return None
        quotient[tuple(left.elements())] = factor // number
    return _from_terms(quotient)


def truncated_quotient(dividend: Dim, divisor: Dim) -> "Dim | None":
    """Integer division as ONNX does it, towards zero."""
    if (exact := exact_quotient(dividend, divisor)) is not None or divisor == 0:
        return exact
    if isinstance(dividend, int) and isinstance(divisor, int):
        return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)
    if never_negative(dividend) and never_negative(divisor):
        return symbol("quotient", dividend, divisor)
    return None


def smaller(a: Dim, b: Dim) -> Dim:
    """The minimum of two numbers that are not negative."""
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else symbol("min", frozenset((a, b)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size of two axes broadcast together, given that they can be."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"cannot broadcast {a} with {b}")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members = _members(a, "broadcast") | _members(b, "broadcast")
    if len(members) > _MAX_FACTORS:
        members = frozenset((a, b))  # nested, or a long chain would take quadratic time
    members = frozenset(dim for dim in members if not _is_capped_copy(dim, members))
    return next(iter(members)) if len(members) == 1 else symbol("broadcast", members)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(shapes) == 2 and shapes[1] in ((), shapes[0]):
        return shapes[0]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(broadcast, dims) for dims in zip(*padded, strict=True))


def _is_capped_copy(dim: Dim, others: frozenset[Dim]) -> bool:
    """min(n, 512) is 1 whenever n is, so broadcasting it with n gives n."""
    operands = _members(dim, "min")
    caps = {item for item in operands if isinstance(item, int) and item >= 1}
    return bool(caps) and operands - caps <= others


def _members(dim: Dim, kind: str) -> frozenset[Dim]:
    """The operands of an atom of this kind, or else the dimension itself."""
    match list(_terms(dim).items()):
        case [((atom,), 1)] if atom.key[0] == kind and isinstance(atom.key[1], frozenset):
            return atom.key[1]
    return frozenset((dim,))


def _terms(dim: Dim) -> Mapping[_Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def _from_terms(terms: Mapping[_Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)
