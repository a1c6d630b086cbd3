"""Random layouts, indices and calls for the property tests. Each draws from a NumPy generator."""

import warnings
from contextlib import contextmanager

import numpy as np

import locograd as lg
from tests.support import chunked_at_random

CALLS = 28
LOCALES = [lg.Locale(name, name, "host") for name in "012"]


@contextmanager
def quietly():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def pick(random, options):
    return options[random.integers(len(options))]


def anywhere(random, array, locales=LOCALES, **options):
    """Chunked at random, and half the time pinned to some of `locales`."""
    chosen = [locales[i] for i in random.permutation(len(locales))[: random.integers(1, len(locales) + 1)]]
    return chunked_at_random(random, array, locale=pick(random, [None, chosen]), **options)


def some_shape(random, least=1):
    return tuple(random.integers(least, 6, random.integers(1, 4)).tolist())


def some_slice(random, length):
    start, stop = (pick(random, [None, int(random.integers(-length - 1, length + 2))]) for _ in range(2))
    return slice(start, stop, pick(random, [None, None, 2, -1, -3]))


def some_index(random, shape):
    """Any of NumPy's kinds of index. Its arrays broadcast together."""
    items, axis, points = [], 0, pick(random, [(), (3,), (2, 3), (0,)])
    while axis < len(shape) and random.random() < 0.9:
        length, kind = shape[axis], pick(random, ["slice", "slice", "new", "gap", "int", "array", "array", "mask"])
        has_arrays = any(isinstance(item, np.ndarray) for item in items)
        if kind == "new":
            items.append(None if has_arrays or random.random() < 0.7 else np.True_)
        elif kind == "gap" and not any(item is Ellipsis for item in items):
            rest = int(random.integers(len(shape) - axis + 1))
            return (
                *items,
                ...,
                *(
                    some_slice(random, n) if i or not n or has_arrays else np.array([n - 1])
                    for i, n in enumerate(shape[len(shape) - rest :])
                ),
            )
        elif kind == "mask" and not has_arrays:
            items.append(random.random(shape[axis : axis + random.integers(1, 3)]) < 0.6)
            axis, points = axis + items[-1].ndim, (int(items[-1].sum()),)
        else:
            own = tuple(pick(random, [n, n, 1]) for n in points)
            if kind == "array" and length:
                items.append(np.asarray(random.integers(-length, length, own)))
            else:
                items.append(
                    int(random.integers(-length, length)) if kind == "int" and length else some_slice(random, length)
                )
            axis += 1
    return tuple(items)


def with_item(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def some_call(random, shape, number=None):
    """A name, and a function of a namespace and one array of `shape`. Numbers below `CALLS` give each in turn."""
    ndim = len(shape)
    axis, other = (int(random.integers(-ndim, ndim)) for _ in range(2))
    length, keep, k = shape[axis], bool(random.integers(2)), int(random.integers(-6, 7))
    axes, index = pick(random, [None, axis, tuple({axis % ndim, other % ndim})]), some_index(random, shape)
    widths, counts = random.integers(0, 7, (ndim, 2)), random.integers(0, 3, length)
    mode = pick(random, ["constant", "edge", "reflect", "symmetric", "wrap", "maximum"])
    window, chosen = int(random.integers(1, length + 1)), random.integers(-length, length, shape)
    calls = {
        "cumsum": lambda m, x: m.cumsum(x, axis),
        "cumprod": lambda m, x: m.cumprod(x, axis),
        "flip": lambda m, x: m.flip(x, axes),
        "roll": lambda m, x: m.roll(x, k, axes),
        "diff": lambda m, x: m.diff(x, 1 + keep, axis),
        "pad": lambda m, x: m.pad(x, widths, mode),
        "tile": lambda m, x: m.tile(x, (2, 1 + keep)),
        "repeat": lambda m, x: m.repeat(x, counts if keep else 2, axis),
        "moveaxis": lambda m, x: m.moveaxis(x, axis, other),
        "ravel": lambda m, x: x.ravel(),
        "tril": lambda m, x: m.tril(x, k // 2),
        "diagonal": lambda m, x: m.diagonal(m.stack([x, x[::-1]], other), k // 3, 0, -1),
        "sort": lambda m, x: m.sort(x, axis),
        "windows": lambda m, x: np.lib.stride_tricks.sliding_window_view(x, window, axis),
        "take_along_axis": lambda m, x: m.take_along_axis(x, chosen, axis),
        "index": lambda m, x: x[index],
        "assign": lambda m, x: with_item(x, index, m.flip(x)[index]),
        "tensordot": lambda m, x: m.tensordot(x, x, (axis, axis)),
        "einsum": lambda m, x: m.einsum("...i,...i,i->...", x, x, x[(0,) * (ndim - 1)]),
        "concatenate": lambda m, x: m.concatenate([x, m.flip(x, axis)], axis),
        **{
            name: lambda m, x, name=name: getattr(m, name)(x, axes, keepdims=keep)
            for name in ("sum", "prod", "mean", "var", "max", "nanmean", "nanmin", "nansum")
        },
    }
    assert len(calls) == CALLS
    name = pick(random, list(calls)) if number is None else list(calls)[number % CALLS]
    return name, calls[name]
