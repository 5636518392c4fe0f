"""Loading and storing vectors of codes, as `formats.packing` lays them out."""

from jitcore.cpu.simd import I8, I16, I32, I64, LANES, Pointer, Value


class PackedCodes:
    """Codes in memory, low bits first.

    A whole vector starts on a byte. A partial one, with a `count`, may start inside a byte if it
    ends within LANES codes of that byte's start. Codes are stored in ascending order: a store
    keeps the earlier codes of its first byte, and clears the rest of its last.
    """

    def __init__(self, address: Value, bits: int) -> None:
        self._address, self._bits = address, bits
        self._word = f"i{bits * LANES}"

    def load(self, index: Value, count: Value | None) -> Value:
        if self._bits >= 8:
            return Pointer(self._address, f"i{self._bits}", index).load(count).to(I32)
        pointer, skipped, byte_count = self._locate(index, count)
        packed = pointer.load(byte_count, self._bits * LANES // 8)
        if count is not None:
            packed = (packed.view(self._word) >> skipped).view(I8)
        width = 8
        while width > self._bits:  # each byte becomes two, holding its low and its high half
            width //= 2
            pairs = packed.to(I16)
            packed = ((pairs | (pairs << (8 - width))) & (0x0101 * (2**width - 1))).view(I8)
        return packed.to(I32)

    def store(self, index: Value, codes: Value, count: Value | None, streaming: bool) -> None:
        if self._bits >= 8:
            element = f"i{self._bits}"
            Pointer(self._address, element, index).store(codes.to(element), count, streaming)
            return
        if count is not None:
            codes = count.first_lanes(LANES).where(codes, 0)
        packed, width = _pair_up(codes & (2**self._bits - 1), self._bits), 2 * self._bits
        if width < 8:  # each two bytes become one
            pairs = packed.view(I16)
            packed = (pairs | (pairs >> (8 - width))).to(I8)
        pointer, skipped, byte_count = self._locate(index, count)
        if count is not None:
            earlier = pointer.scalar().view(I8).to(self._word) & ((skipped.like(1) << skipped) - 1)
            packed = ((packed.view(self._word) << skipped) | earlier).view(I8)
        pointer.store(packed, byte_count, streaming)

    def _locate(self, index: Value, count: Value | None) -> tuple[Pointer, Value, Value | None]:
        """The first byte, the bits of it that come before `index`, and the number of bytes."""
        per_byte = 8 // self._bits
        skipped = (index & (per_byte - 1)) * self._bits
        byte_count = None if count is None else (skipped + count * self._bits + 7) >> 3
        pointer = Pointer(self._address, I8, index >> (per_byte.bit_length() - 1))
        return pointer, skipped.view(I64).to(self._word), byte_count


def _pair_up(codes: Value, bits: int) -> Value:
    """A byte for each two codes. They are narrowed in the order that AVX2 does it fastest."""
    order = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]
    pairs = codes.shuffle(codes, order).to(I16).view(I32)
    joined = (pairs | (pairs >> (16 - bits))).view(I8)
    return joined.shuffle(joined, [0, 4, 16, 20, 8, 12, 24, 28])
