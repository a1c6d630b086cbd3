"""A row of the op tables, and the makers of its inputs."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Row:
    """`function(m, *inputs)` is run with `m` as locograd and, unless there is an `oracle`, as NumPy."""

    name: str
    function: object
    inputs: tuple
    oracle: object = None

    def arrays(self, random):
        return [make(random) for make in self.inputs]

    def expected(self, arrays):
        with np.errstate(all="ignore"):
            return self.oracle(*arrays) if self.oracle else self.function(np, *arrays)


def real(*shape):
    return lambda random: random.standard_normal(shape)


def cplx(*shape):
    return lambda random: random.standard_normal(shape) + 1j * random.standard_normal(shape)


def normal_like(random, x):
    return (cplx if np.iscomplexobj(x) else real)(*np.shape(x))(random)


def between(low, high, *shape):
    return lambda random: random.uniform(low, high, shape)


def whole(low, high, *shape, dtype="int64"):
    return lambda random: random.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return lambda random: random.random(shape) < 0.6


def gappy(*shape):
    """A third is NaN, but never the first element of a row or a column."""

    def make(random):
        array = random.uniform(0.5, 2, shape) * random.choice([-1, 1], shape)
        array[1:, 1:][random.random(array[1:, 1:].shape) < 0.4] = np.nan
        return array

    return make


def called(name, *arguments, on, **options):
    """The row of ``name(x, *arguments, **options)``."""
    title = " ".join(map(str, [name, *arguments, *(f"{key}={value}" for key, value in options.items())]))
    return Row(title, lambda m, x: getattr(m, name)(x, *arguments, **options), (on,))


def named(names, *inputs):
    return [Row(name, lambda m, *x, name=name: getattr(m, name)(*x), inputs) for name in names.split()]
