"""States to save, and how to compare them."""

import json
import resource
from contextlib import contextmanager

import numpy as np

import locograd as lg

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def every_kind_of_value():
    """What version-1.checkpoint holds, so it must stay as it is."""
    return {
        "model": {"0.weight": lg.tensor(np.arange(35.0).reshape(5, 7), chunks=((1, 0, 4), (3, 4)))},
        "dtypes": {name: lg.tensor(np.arange(5).astype(name), chunks=3) for name in DTYPES},
        "shapes": [lg.tensor(2.5), lg.zeros((0, 3)), lg.zeros(4, chunks=2), lg.tensor([np.nan, -np.inf, -0.0])],
        "numpy": [np.arange(6).reshape(2, 3).T, np.array(1.5, "float32"), np.zeros((2, 0)), np.ones(2, lg.bfloat16)],
        "scalars": [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.True_, lg.bfloat16.type(1.5)],
        "json": [None, True, 1, 1.0, -0.0, 2**100, "é\n", float("nan"), float("inf"), -float("inf"), [], {}, ()],
        "keys": {0: "int", "0": "str", (1, "a"): (0.9, 0.999), None: 1, 2.5: 2},
        "names": {key: lg.full(1, i) for i, key in enumerate(["a/b", "a_b", "A_B", "..", "", "é", "x" * 300])},
        "zarr.json": lg.ones(1),
        "like a tag": {"tensor": "model.0.weight"},
        "losses": [i / 8 for i in range(1024)],
    }


def assert_equal_states(actual, expected):
    """The same types, order and bits throughout. The tensors are computed together, in one round trip."""
    pairs = list(_leaves(actual, expected))
    tensors = [value for pair in pairs for value in pair if isinstance(value, lg.Tensor)]
    computed = iter(lg.compute(*tensors))
    for ours, theirs in pairs:
        if isinstance(theirs, lg.Tensor):
            ours, theirs = next(computed), next(computed)
        if isinstance(theirs, np.ndarray):
            assert (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
        else:
            assert repr(ours) == repr(theirs)


def _leaves(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        yield from _leaves(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            yield from _leaves(*pair)
    else:
        yield actual, expected


def current(checkpoint):
    """The folder of its current generation."""
    root = json.loads((checkpoint / "zarr.json").read_text())
    return checkpoint / root["attributes"]["locograd_checkpoint"]["generations"][0]["name"]


def limit_files(size):
    """From now on the system refuses this process a larger file. Gives the limit that held before."""
    before, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    return before


@contextmanager
def files_limited_to(size):
    before = limit_files(size)
    try:
        yield
    finally:
        limit_files(before)
