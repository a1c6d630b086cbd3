"""Emits the transforms, with a negative sign, of a few complex vectors that are in registers."""

from collections.abc import Sequence
from math import cos, sin, sqrt, tau

from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.pairs import Pair


def plus_and_minus(x: Pair, y: Pair) -> tuple[Pair, Pair]:
    return Pair(x.real + y.real, x.imag + y.imag), Pair(x.real - y.real, x.imag - y.imag)


def butterfly(terms: Sequence[Pair]) -> list[Pair]:
    """Of one, two, four or eight terms, or of an odd number."""
    count = len(terms)
    if count % 2:
        return _of_odd(terms)
    halves = zip(butterfly(terms[::2]), butterfly(terms[1::2]), strict=True)
    low, high = zip(*(_joined(even, odd, 8 * k // count) for k, (even, odd) in enumerate(halves)), strict=True)
    return [*low, *high]


def _joined(x: Pair, y: Pair, eighths: int) -> tuple[Pair, Pair]:
    """`x` plus and minus `y` turned clockwise by eighths of a circle."""
    if eighths >= 2:
        y = Pair(y.imag, -y.real)
    if eighths % 2 == 0:
        return plus_and_minus(x, y)
    y = Pair(y.real + y.imag, y.imag - y.real)
    return _scaled_sum(x, y, sqrt(0.5)), _scaled_sum(x, y, -sqrt(0.5))


def _scaled_sum(x: Pair | None, y: Pair, factor: float) -> Pair:
    """``x + factor * y``"""
    if x is None:
        return Pair(y.real * factor, y.imag * factor)
    return Pair(multiply_add(y.real, factor, x.real), multiply_add(y.imag, factor, x.imag))


def _of_odd(terms: Sequence[Pair]) -> list[Pair]:
    """Opposite terms share their cosines, and their sines but for the sign. So do opposite results."""
    count, results = len(terms), list(terms)
    opposites = {j: plus_and_minus(terms[j], terms[-j]) for j in range(1, count // 2 + 1)}
    for k, (total, _) in opposites.items():
        results[0], _ = plus_and_minus(results[0], total)
        cosines, sines = terms[0], None
        for j, (both, difference) in opposites.items():
            cosines = _scaled_sum(cosines, both, cos(tau * (j * k % count) / count))
            sines = _scaled_sum(sines, difference, sin(tau * (j * k % count) / count))
        assert sines is not None
        results[k], results[-k] = _joined(cosines, sines, 2)
    return results
