"""`jit` freezes nothing that comes from outside the program: entropy, the clock, files, or a library's object."""

import array
import configparser
import contextlib
import copy
import cProfile
import datetime
import gc
import importlib
import io
import itertools
import logging
import os
import profile
import queue
import random
import secrets
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from types import SimpleNamespace

import dask
import numba
import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._transforms.jitting import closure, function, libraries
from tests.transforms.test_jit import counted

pytestmark = pytest.mark.filterwarnings("ignore:a jitted function is recorded at every call")
RATE = 1.0
CLOCK = partial(time.perf_counter_ns)

UNREPEATABLE = {
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().rand(),
    "np.random": lambda: np.random.rand(),
    "Random": lambda: random.Random().random(),
    "random": lambda: random.random(),
    "SystemRandom": lambda: random.SystemRandom().random(),
    "urandom": lambda: int.from_bytes(os.urandom(6)),
    "secrets": lambda: secrets.randbits(48),
    "uuid": lambda: uuid.uuid4().int % 2**48,
    "clock": lambda: time.perf_counter_ns() % 2**48,
    "partial": lambda: CLOCK() % 2**48,
    "datetime": lambda: datetime.datetime.now().timestamp(),
}


@pytest.mark.parametrize("source", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_entropy_and_the_clock_are_read_at_each_call(source):
    inner = lg.jit(lambda x: x + source())
    for f in (inner, lg.jit(lambda x: inner(x) * 2)):
        assert len({f(0.0).item() for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "source",
    [lambda: np.random.default_rng().random() < 2, lambda: datetime.date.today().year, lambda: np.datetime64("today")],
)
def test_it_is_no_proof_that_two_calls_agree_and_the_user_is_told_of_the_cost(source):
    f, runs = counted(lambda x: x if source() else -x)
    with pytest.warns(UserWarning, match=r"every call.* because it (calls \S+ \(.*test_jit_outside.py|uses 'today')"):
        assert [f(1.0).item() for _ in range(3)] == [1, 1, 1]
    assert len(runs) == 3


def numbers_in_a_queue():
    numbers = queue.Queue()
    for number in range(9):
        numbers.put(number)
    return numbers


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: iter(range(9)), next),
        (itertools.count, lambda items: sum(itertools.islice(items, 2))),
        (lambda: (n * n for n in range(9)), lambda items: items.send(None)),
        (lambda: itertools.cycle([1, 2]).__next__, lambda step: step()),
        (lambda: io.StringIO("1\n2\n3\n4\n"), lambda file: int(file.readline())),
        (numbers_in_a_queue, lambda numbers: numbers.get()),
        (lambda: np.random.default_rng(0), lambda rng: rng.random()),
        (lambda: np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random()),
        (lambda: type("Own", (random.Random,), {})(0), lambda rng: rng.random()),
    ],
)
def test_what_the_function_moves_moves_at_each_call(make, take):
    plain, state = make(), make()
    f = lg.jit(lambda x: x + take(state))
    assert [f(0.0).item() for _ in range(4)] == [take(plain) for _ in range(4)]


def test_seeding_numpy_happens_at_each_call():
    f, state = lg.jit(lambda x: np.random.seed(0) or x + np.random.rand()), np.random.get_state()
    found = [f(0.0).item() for _ in range(3)] + [np.random.rand(), f(0.0).item(), np.random.rand()]
    np.random.set_state(state)
    first, second = np.random.RandomState(0).rand(2)
    assert found == [first, first, first, second, first, second]


def assert_followed(read, write, recordings=None):
    """Of a jitted function, and of one that calls it."""
    inner, runs = counted(lambda x: x * read())
    outer = lg.jit(lambda x: inner(x) + 0)
    for value in (2, 3):
        write(value)
        assert [f(1.0).item() for f in (inner, inner, outer, outer)] == [value] * 4
    assert recordings is None or len(runs) <= recordings


@pytest.mark.slow
def test_the_state_of_the_process_is_followed(monkeypatch, tmp_path):
    assert_followed(lambda: int(os.getenv("RATE")), lambda value: monkeypatch.setenv("RATE", str(value)), 4)
    with dask.config.set(rate=0):
        assert_followed(lambda: dask.config.get("rate"), lambda value: dask.config.set(rate=value), 4)
    path = tmp_path / "rate.npy"
    assert_followed(lambda: np.load(path), partial(np.save, path))
    assert_followed(lambda: int(path.read_text()), lambda value: path.write_text(str(value)))


@pytest.mark.slow
def test_libraries_objects_are_followed():
    numbers, parser, event = array.array("d", [0]), configparser.ConfigParser(), threading.Event()
    view, layers, boxed = memoryview(numbers), {nn.LeakyReLU()}, np.array([SimpleNamespace()])
    assert_followed(lambda: numbers[0], partial(numbers.__setitem__, 0), 4)
    assert_followed(lambda: view[0], partial(numbers.__setitem__, 0))
    assert_followed(lambda: parser.getint("a", "b"), lambda value: parser.read_dict({"a": {"b": value}}), 8)
    assert_followed(lambda: 2 + event.is_set(), lambda value: value == 3 and event.set(), 4)
    assert_followed(lambda: sum(each.negative_slope for each in layers), partial(setattr, *layers, "negative_slope"), 4)
    assert_followed(lambda: boxed[0].rate, partial(setattr, boxed[0], "rate"), 4)


@pytest.mark.slow
def test_a_function_that_only_a_library_calls_is_followed(monkeypatch):
    scale = np.vectorize(lambda x: x * RATE)
    assert_followed(lambda: scale(1.0), partial(monkeypatch.setitem, globals(), "RATE"))


@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_may_be_filled_anew(size, monkeypatch):
    rate = lru_cache(size)(lambda: RATE)
    assert_followed(rate, lambda value: (monkeypatch.setitem(globals(), "RATE", value), rate.cache_clear(), rate()), 4)


@pytest.mark.parametrize("read", [lambda s: vars(s).popitem()[1], lambda s: int("{0.step}".format(s))])  # noqa: UP030, UP032
def test_a_count_may_be_read_without_its_name(read):
    state = SimpleNamespace(step=0)

    @lg.jit
    def f(x):
        state.step += 1
        return x * read(copy.copy(state))

    assert [f(1.0).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.large
def test_a_compiled_function_may_draw():
    draw = numba.njit(lambda: np.random.rand())
    draw()
    f = lg.jit(lambda x: x + draw())
    assert len({f(0.0).item() for _ in range(3)}) == 3


@pytest.mark.slow
def test_pandas_and_xarray_are_followed():
    pandas, xarray = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    frame, series = pandas.DataFrame({"a": [0.0, 1.0], "b": ["x", "y"]}), pandas.Series({"a": 0.0})
    assert_followed(lambda: frame["a"].iloc[0], partial(frame.loc.__setitem__, (0, "a")), 8)
    assert_followed(lambda: frame.a.to_numpy().max(), partial(frame.__setitem__, "a"), 8)
    assert_followed(lambda: lg.tensor(series).sum(), partial(series.__setitem__, "a"), 8)
    data = xarray.Dataset({"a": ("k", [0.0])}, {"k": ["x"]})
    assert_followed(lambda: data["a"].item(), lambda value: data.update({"a": ("k", [value])}), 4)
    assert_followed(lambda: data["a"].rate, lambda value: data["a"].attrs.update(rate=value), 4)
    lazy = data["a"].chunk()
    assert_followed(lambda: lazy.values[0], partial(lazy.__setitem__, 0))
    with pytest.raises(lg.LocogradError, match="cannot keep a tensor"):
        lg.jit(lambda x: data.update({"b": ("k", x + 1)}))(np.ones(1))


class Holding(nn.Module):
    def __init__(self, **things):
        vars(self).update(things)

    def forward(self, x):
        with self.lock:
            self.log.warning("recording %s", x.shape)
            print(x.shape, file=sys.stderr)
            warnings.warn("recording", stacklevel=1)
        return x * self.rate * random.Random(0).uniform(1, 1)

    def first(self):
        return self.data[0]


@pytest.mark.slow
def test_a_large_array_is_followed_if_it_is_used(monkeypatch):
    for module in (closure, libraries):
        monkeypatch.setattr(module, "LARGEST_COMPARED", 1 << 14)
    data = np.zeros(1 << 12)
    holder, nested = Holding(data=data), {"train": [data[1:]]}
    hooked = type("Hooked", (nn.Identity,), {})()
    hooked.register_forward_hook(partial(lambda table, *_: table[0], data))
    for read in (lambda: data[0], holder.first, lambda: nested["train"][0][0], lambda: hooked(1)):
        assert_followed(read, data.fill)


@pytest.mark.filterwarnings("ignore:recording")
@pytest.mark.parametrize("has_client", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_is_harmless_or_unused_needs_no_new_recording(has_client, request, monkeypatch):
    monkeypatch.setattr(closure, "LARGEST_COMPARED", 1 << 14)
    unused = {"data": np.zeros(1 << 12), "items": itertools.count(), "rng": np.random.default_rng(0)}
    unused |= {"client": has_client and request.getfixturevalue("client"), "jobs": queue.Queue()}
    model = Holding(rate=2, log=logging.getLogger(__name__), lock=threading.Lock(), module=logging, **unused)
    f, runs = counted(model)
    for _ in range(3):
        assert f(1.0).item() == 2
        model.data[0] += next(model.items) + model.rng.random()
        model.jobs.put(1)
    assert len(runs) == 1


@pytest.mark.parametrize(
    "helper", [lambda: np.prod((1, 1)), contextlib.contextmanager(lambda: (yield)), lambda: os.path.join("a", "b")]
)
def test_a_librarys_helper_does_not_count_as_a_use_of_all_that_is_in_reach(helper):
    holder = Holding(rate=2, batches=itertools.count())
    f, runs = counted(lambda x: helper() and x * holder.rate)
    assert [f(1.0).item() for _ in range(3)] == [2] * 3
    assert len(runs) == 1


def test_an_installed_package_that_uses_locograd_is_followed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "installed_models").mkdir(parents=True)
    (folder / "settings.py").write_text("RATE = 0")
    (folder / "__init__.py").write_text("import locograd\ndef rate():\n from .settings import RATE\n return RATE")
    monkeypatch.syspath_prepend(folder.parent)
    settings = importlib.import_module("installed_models.settings")
    try:
        assert_followed(sys.modules["installed_models"].rate, partial(setattr, settings, "RATE"), 4)
    finally:
        del sys.modules["installed_models"], sys.modules["installed_models.settings"]


def test_changes_to_other_objects_happen_at_each_call():
    def marked():
        pass

    seen = set()
    f = lg.jit(lambda x: (seen.add(1), set()))
    g = lg.jit(lambda x: set_mark(marked))
    for _ in range(3):
        f(1.0)[1].add(2), g(1.0)
        assert (seen, f(1.0)[1], marked.mark) == ({1}, set(), True)
        seen.clear()
        marked.mark = False
    with pytest.raises(lg.LocogradError, match="cannot keep a tensor"):
        lg.jit(lambda x: seen.add(x + 1))(1.0)


def set_mark(holder):
    holder.mark = True


def test_a_profiler_and_the_collector_go_on_afterwards():
    with cProfile.Profile() as profiler:
        before = sys.getprofile()
        lg.jit(lambda x: x + 1)(1.0)
        with pytest.raises(ZeroDivisionError):
            lg.jit(lambda x: 1 / 0)(1.0)
        assert (sys.getprofile(), gc.isenabled()) == (before, True)
        set_mark(SimpleNamespace())
    assert set_mark.__code__ in [entry.code for entry in profiler.getstats()]


def test_a_profiler_that_matches_calls_with_returns_goes_on_too():
    gc.disable()  # it would stumble over Dask's callback
    try:
        assert profile.Profile().runcall(lg.jit(lambda x: x + 1), 1.0).item() == 2
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_waiting_for_a_jitted_call_in_another_thread_does_not_hang(monkeypatch):
    monkeypatch.setattr(function, "_LONGEST_WAIT", 0.01)
    with ThreadPoolExecutor(1) as pool, pytest.raises(lg.LocogradError, match="another thread"):
        lg.jit(lambda x: pool.submit(lg.jit(lg.sin), x).result())(1.0)
