"""How many samples a shape needs, for data in general position. Integer arithmetic only.

The rule is that of Derksen, Makam and Walter (2022), "Maximum likelihood estimation for tensor
normal models via castling transforms", which contains the matrix case.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from kronfit.arguments import whole_number
from kronfit.errors import InputError, TooLargeError
from kronfit.matrix.theory.verdict import Verdict

MAX_AXES = 16
MAX_LENGTH = 100_000


class SampleSize(NamedTuple):
    """The smallest n for a bounded likelihood, for a maximum, and for a unique one."""

    bounded: int
    exists: int
    unique: int


def by(shape: Iterable[int]) -> str:
    """A shape as it is read aloud: 4 x 5."""
    return " x ".join(map(str, shape))


def checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    lengths = tuple(shape) if isinstance(shape, Iterable) else ()
    if not lengths:
        raise InputError(f"Give the shape of one sample, such as (64, 256); got {shape!r}.")
    lengths = tuple(whole_number("The length of an axis", m) for m in lengths)
    if len(lengths) > MAX_AXES or max(lengths) > MAX_LENGTH:
        raise TooLargeError(
            f"A sample may have {MAX_AXES} axes of length {MAX_LENGTH:,}; "
            f"got {len(lengths)} axes, the longest of length {max(lengths):,}."
        )
    return lengths


def samples_lost(mean: Any) -> int:
    """The samples that a mean uses up: the rank of its design."""
    if isinstance(mean, str):
        if mean not in ("free", "zero"):
            raise InputError(
                f"mean must be 'free', 'zero' or the rank of a regression design; got {mean!r}."
            )
        return int(mean == "free")
    if hasattr(mean, "rank"):
        return int(mean.rank)
    return whole_number("The rank of the design of the mean", mean, least=0)


def zero_mean_verdict(shape: Iterable[int], n: int) -> Verdict:
    """`generic_verdict` without the checks, for n residual degrees of freedom."""
    if n < 1:
        return Verdict.UNBOUNDED
    while True:
        shape = sorted(m for m in shape if m > 1)
        if not shape:
            return Verdict.UNIQUE
        *others, longest = shape
        room = n * prod(others)
        if longest > room:
            return Verdict.UNBOUNDED
        if longest == room:
            return Verdict.NONUNIQUE if others else Verdict.UNIQUE
        # A pair of matrices, as two samples or as two slices of one, castles in equal steps.
        pair = len(shape) > 1 and room == 2 * others[-1]
        if 2 * longest <= room:
            if pair and longest == others[-1]:
                return Verdict.DATA_DEPENDENT if longest == 2 else Verdict.NONUNIQUE
            return Verdict.UNIQUE
        step = longest - others[-1] if pair else 0
        if step and others[-1] > 4 * step:
            rest = others[-1] % step + 3 * step
            shape = [*others[:-1], rest, rest + step]
        else:
            shape = [*others, room - longest]


def castlings(shape: Iterable[int], n: int, axes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each castling that shortens one of `axes`, as (axis, its size, the vectors along it).

    The size becomes vectors - size. Where that leaves nothing, the castling is the last.
    """
    sizes = list(shape)
    while axes:
        axis = max(axes, key=sizes.__getitem__)
        size = sizes[axis]
        if size == 0 or 2 * size <= (vectors := n * prod(sizes) // size):
            return
        yield axis, size, vectors
        if size >= vectors:
            return
        sizes[axis] = vectors - size


def generic_verdict(shape: Iterable[int], n: int, mean: Any = "free") -> Verdict:
    """The verdict for almost all samples of this shape and number.

    `mean` is "free", "zero", a `Regression`, a `Groups`, or the rank of the design of the mean.
    """
    return zero_mean_verdict(checked_shape(shape), whole_number("n", n) - samples_lost(mean))


def steps_defined_from(shape: tuple[int, ...]) -> int:
    """The residual degrees of freedom from which each flip-flop step has a full-rank matrix."""
    return -(-(max(shape) ** 2) // prod(shape))


def sample_size(shape: Iterable[int], mean: Any = "free") -> SampleSize:
    """The smallest n from which each property holds for almost all data. See `generic_verdict`."""
    lengths, lost = checked_shape(shape), samples_lost(mean)
    n = steps_defined_from(lengths)
    while zero_mean_verdict(lengths, n) is Verdict.UNBOUNDED:
        n += 1
    bounded = n
    while zero_mean_verdict(lengths, n) is not Verdict.UNIQUE:
        n += 1
    return SampleSize(bounded + lost, bounded + lost, n + lost)
