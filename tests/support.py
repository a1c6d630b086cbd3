"""Helpers that several test files share."""

import contextlib
import os
import threading
import time
from pathlib import Path

import numpy as np

import locograd as lg
from locograd import nn
from locograd._runtime.dask import adapter


def random_chunks(random, shape):
    """Uneven, sometimes with empty chunks, sometimes unchunked."""
    splits = (np.sort(random.integers(0, length + 1, random.integers(0, 4))) for length in shape)
    return tuple(tuple(np.diff([0, *inner, length]).tolist()) for inner, length in zip(splits, shape, strict=True))


def chunked_at_random(random, array, **options):
    return lg.tensor(array, chunks=random_chunks(random, np.shape(array)), **options)


def assert_same(actual, expected, tolerance=1e-11):
    """The same shape, dtype and, up to rounding, values."""
    actual = actual.compute() if isinstance(actual, lg.Tensor) else actual
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        wide = complex if expected.dtype.kind == "c" else float
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def peak_resident_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def count_open(kind):
    """This process's descriptors with `kind` in their name."""
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
            count += kind in os.readlink(link)
    return count


def leftovers(dask_worker):
    """Resident arrays, step threads and shared memory segments."""
    contexts = adapter.service_of(dask_worker).contexts.values()
    return (
        sum(len(context.held) + len(context.inherited) for context in contexts),
        sum(thread.name == "locograd-steps" for thread in threading.enumerate()),
        count_open("memfd:locograd"),
    )


def is_clean(client):
    return set(client.run(leftovers).values()) == {(0, 0, 0)}


def small_cnn(layers=nn, dropout=0.0):
    """Its first linear weight is large enough for its update to be spread over the locales."""
    return layers.Sequential(
        *(layers.Conv2d(1, 8, 3, padding=1), layers.ReLU(), layers.MaxPool2d(2)),
        *(layers.Conv2d(8, 16, 3, padding=1), layers.ReLU(), layers.Flatten(), layers.Dropout(dropout)),
        *(layers.Linear(256, 131), layers.ReLU(), layers.Linear(131, 10)),
    )


def write_images(store, rows=103, chunk=10):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (rows, 1, 8, 8), "uint8"), random.integers(0, 10, rows, "uint8")
    lg.tensor(images, chunks={0: chunk}).to_zarr(store, "images")
    lg.tensor(labels, chunks=3 * chunk + 1).to_zarr(store, "labels")
    return images, labels


def image_loader(store, batch_size=25, **options):
    """103 rows in batches of 25: neither 2 nor 3 locales divide them, and the last has 3 rows."""
    images, labels = lg.from_zarr(store, "images"), lg.from_zarr(store, "labels")
    return lg.DataLoader(images / 255, labels, batch_size=batch_size, **options)


def plain_step(model, optimizer, inputs, targets, loss_function=nn.functional.cross_entropy):
    optimizer.zero_grad()
    loss = loss_function(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss


def values_of(model):
    state = model.state_dict()
    return dict(zip(state, lg.compute(*state.values()), strict=True))
