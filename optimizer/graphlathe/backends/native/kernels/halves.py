"""Products in bfloat16, with two numbers in each 32-bit word. Their sums stay in float32.

Where an instruction multiplies such words, each holds two steps along the depth, of the weights and
of a row alike. Elsewhere only the weights are halved, and a word holds two columns.
"""

import torch

from graphlathe.backends.native.code.values import F32, I32, Type, Value
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.tensors.indices import Index

_BFLOAT, _UPPER = Type("bfloat", 16), 0xFFFF0000


def words_for(count: int, lanes: int) -> int:
    return -(-count // (2 * lanes)) * lanes


def in_words(weights: torch.Tensor, axis: int, lanes: int) -> torch.Tensor:
    """As floats. Along `axis`, each vector's worth shares its words with the next."""
    along = weights.movedim(axis, -1).bfloat16()
    along = torch.nn.functional.pad(along, (0, -along.shape[-1] % (2 * lanes)))
    pairs = along.unflatten(-1, (-1, 2, lanes)).mT.flatten(-3).contiguous()
    return pairs.view(torch.float32).movedim(-1, axis)


def widened(words: Value, upper: bool) -> Value:
    bits = words.bits_as(I32)
    return (bits & _UPPER if upper else bits << 16).bits_as(F32)


def narrow_row(code: Writer, row: Value, depth: int) -> None:
    """In place, and in the order of `in_words`."""
    lanes = code.lanes

    def rounded(start: Index, full: bool) -> Value:
        x = code.read(row, code.run(start, depth, full))
        # Rounding a NaN's bits could carry it into a number.
        return x.equals(x).choose(x.bits_as(I32) + 0x8000, 0x7FC00000)

    def join(word: Index, full: bool) -> None:
        words = rounded(2 * word, full) >> 16 & 0xFFFF
        if full or depth % (2 * lanes) > lanes:
            words = words | rounded(2 * word + lanes, full) & _UPPER
        code.store(code.address(row, word), words.bits_as(F32))

    whole = depth // (2 * lanes)
    with code.each(0, whole) as number:
        join(number * lanes, True)
    if depth % (2 * lanes):
        join(whole * lanes, False)


def dot_plus(left: Value, right: Value, total: Value) -> Value:
    code = total.code
    return code.call(
        code.isa.half_dots, total.type, total, *(x.bits_as(_BFLOAT) for x in (left, right))
    )
