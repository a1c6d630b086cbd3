"""scan and checkpoint against the plain Python that they stand for."""

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd._io.zarr.reading import ZarrReader
from locograd._runtime.client import loops
from locograd.nn import functional
from tests.support import assert_same, chunked_at_random


def unrolled(f, carry, xs):
    ys = []
    for i in range(len(xs)):
        carry, y = f(carry, xs[i])
        ys.append(y)
    return carry, lg.stack(ys)


def recurrence(scan, length, make):
    """The results and gradients of a small recurrent network with a tuple for a carry."""
    random = np.random.default_rng(0)
    h, w, xs = (make(random, random.normal(size=s) / 2, requires_grad=True) for s in [(4, 3), (3, 3), (length, 4, 3)])

    def step(carry, x):
        state, count, total = carry
        state = lg.tanh(state @ w + x + 0.1 * lg.roll(state, 1, 0))
        return (state, count + 1, total + state.mean() * count), state.sum(1)

    (state, count, total), ys = scan(step, (h, lg.tensor(0), lg.tensor(0.0)), xs)
    loss = (state**2).sum() + total + (ys * random.normal(size=ys.shape)).sum()
    loss.backward()
    return lg.compute(loss, count, ys, h.grad, w.grad, xs.grad)


def in_one_chunk(random, array, **options):
    return lg.tensor(array, **options)


@pytest.mark.parametrize("length", [1, 3, 18, pytest.param(37, marks=pytest.mark.large)])
@pytest.mark.parametrize("make", [in_one_chunk, chunked_at_random])
def test_scan_equals_the_loop(length, make, pretend):
    pretend(2)
    for actual, expected in zip(recurrence(lg.scan, length, make), recurrence(unrolled, length, make), strict=True):
        assert_same(actual, expected)


def test_scan_on_a_real_cluster(request):
    expected = recurrence(unrolled, 17, chunked_at_random)
    request.getfixturevalue("client")
    for actual, value in zip(recurrence(lg.scan, 17, chunked_at_random), expected, strict=True):
        assert_same(actual, value)


@pytest.mark.parametrize(("states", "strides"), [(400, [1]), (30, [11, 1]), (14, [25, 5, 1])])
def test_the_gradient_keeps_as_many_states_as_fit(states, strides, pretend, monkeypatch):
    pretend(1, budget=2 * states * 800)
    seen, choose = [], loops._Driver._strides
    monkeypatch.setattr(loops._Driver, "_strides", lambda self: seen.append(choose(self)) or seen[-1])
    monkeypatch.setattr(loops, "LONGEST_UNROLLED", 1)
    k = lg.tensor(1.01, requires_grad=True)
    lg.scan(lambda u, _: (u * k, None), lg.ones(100), length=110)[0].sum().backward()
    assert k.grad.item() == pytest.approx(100 * 110 * 1.01**109)
    assert seen[-1] == strides


def test_a_state_or_a_stack_that_cannot_fit_is_refused(pretend):
    pretend(1, budget=4000)
    k = lg.tensor(1.0, requires_grad=True)
    last, stack = lg.scan(lambda u, _: (u * k, u), lg.ones(100), length=100)
    with pytest.raises(lg.MemoryBudgetError, match="Add it up in the carry"):
        stack.sum().item()
    last.sum().backward()
    with pytest.raises(lg.MemoryBudgetError, match="8 states"):
        k.grad.item()


def test_scan_is_one_node_and_records_its_function_once():
    calls = []

    def step(u, _):
        calls.append(1)
        return lg.sin(u), None

    short, long = (lg.scan(step, lg.ones(3), length=length)[0] for length in (2, 10**9))
    assert len(calls) == 2 and short.tree_height == long.tree_height
    assert "a scan of 1000000000 steps" in str(lg.explain(long.sum()))


@pytest.mark.parametrize("length", [4, 20])
def test_dropout_draws_a_new_mask_each_iteration_and_the_gradient_sees_the_same(length):
    x = lg.ones(200, requires_grad=True)
    _, masks = lg.scan(lambda carry, _: (carry, functional.dropout(x, 0.5)), None, length=length)
    masks.sum().backward()
    values = masks.compute()
    agreement = (values[:, None] == values).mean(2)[~np.eye(length, dtype=bool)]
    assert agreement.min() > 0.35 and agreement.max() < 0.65
    assert_same(x.grad, values.sum(0))


@pytest.mark.parametrize("length", [3, 18])
def test_second_derivatives_and_jvp_through_a_scan(length):
    def power(x):
        return lg.scan(lambda product, _: (product * x, None), 1, length=length)[0]

    assert lg.grad(lg.grad(power))(1.1).item() == pytest.approx(length * (length - 1) * 1.1 ** (length - 2))
    assert lg.jvp(power, (1.1,), (2.0,))[1].item() == pytest.approx(2 * length * 1.1 ** (length - 1))


def test_nested_scans_an_empty_one_and_an_optimizer_step():
    w = lg.tensor(1.0, requires_grad=True)

    def outer(state, _):
        return {"u": lg.scan(lambda u, _: (u * w, None), state["u"], length=3)[0]}, None

    loss = lg.scan(outer, {"u": 1.0}, length=20)[0]["u"]
    loss.backward()
    lg.optim.SGD([w], lr=0.01).step()
    assert (loss.item(), w.item()) == pytest.approx((1, 0.4))
    assert lg.scan(lambda c, x: (c + x, x), 2.0, lg.zeros((0,)))[1].compute().shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.scan(lambda c, x: (c, x), 0.0), "needs xs, or a length"),
        (lambda: lg.scan(lambda c, x: (c, None), 0.0, (lg.ones(3), lg.ones(4))), "disagree"),
        (lambda: lg.scan(lambda c, x: ({"v": c["u"]}, None), {"u": 0.0}, length=2), r"\['u'\] and \['v'\]"),
        (lambda: lg.scan(lambda c, x: c, 0.0, length=2), "a pair"),
        (lambda: lg.scan(lambda c, x: (c[1:], None), lg.ones(3), length=2), r"float64\[3\].*float64\[2\]"),
        (lambda: lg.scan(lambda c, x: (c if c > 0 else -c, None), 1.0, length=2), "no values to compute or branch on"),
    ],
)
def test_bad_scans_are_refused_by_name(call, message):
    with pytest.raises(lg.LocogradError, match=message):
        call()


def deep_network(wrap, chunks):
    lg.random.seed(0)
    x = lg.random.normal(size=(2000, 8), chunks=chunks).persist()
    weights = [(lg.random.normal(size=(8, 8)) / 3).persist().requires_grad_() for _ in range(8)]
    for w in weights:

        def block(x, w=w):
            for _ in range(6):
                x = functional.dropout(lg.tanh(x @ w), 0.1)
            return x

        x = wrap(block)(x)
    x.mean().backward()
    return [w.grad for w in weights]


@pytest.mark.parametrize("chunks", [pytest.param(None, marks=pytest.mark.large), {0: 700}])
def test_checkpoint_gives_the_same_gradients_in_less_memory(chunks, pretend):
    pretend(2)
    plain, saving = deep_network(lambda f: f, chunks), deep_network(lg.checkpoint, chunks)
    assert lg.explain(*saving).peak_memory < lg.explain(*plain).peak_memory / 2
    for actual, expected in zip(lg.compute(*saving), lg.compute(*plain), strict=True):
        assert_same(actual, expected)


def test_checkpoint_nests_and_has_higher_derivatives():
    f = lg.checkpoint(lambda x: {"y": lg.checkpoint(lg.sin)(x) * x, "name": "kept"})
    assert f(lg.ones(()))["name"] == "kept"
    assert lg.grad(lg.grad(lambda x: f(x)["y"]))(0.5).item() == pytest.approx(2 * np.cos(0.5) - 0.5 * np.sin(0.5))


def test_half_precision_gradients_of_closed_over_tensors_keep_growing():
    w = lg.ones((), dtype=lg.bfloat16, requires_grad=True)
    for xs in ([256.0] + [1.0] * 12, [1.0] * 64 + [4096.0]):  # 256 + 1 and 4096 + 16 round back down
        for data in (xs, xs[::-1]):
            w.grad = None
            ys = lg.scan(lambda c, x: (c, x * w), None, lg.tensor(data, dtype=lg.bfloat16))[1]
            ys.astype("float32").sum().backward()
            assert (w.grad.dtype, w.grad.item()) == (lg.bfloat16, sum(xs))


def test_checkpoint_gives_labelled_results_back_labelled():
    values = np.arange(3.0)
    d = lg.from_xarray(xr.DataArray(values, coords={"x": [5, 6, 7]}, name="u"), requires_grad=True)
    array, dataset = lg.checkpoint(lambda d: (np.sin(d), xr.Dataset({"a": d**2, "b": ("x", values)})))(d)
    assert (array.name, list(array.x), list(dataset)) == ("u", [5, 6, 7], ["a", "b"])
    assert array.data.op == dataset.a.data.op == lg.checkpoint(lg.sin)(d.data).op
    (array + dataset.a).sum().data.backward()
    assert_same(d.data.grad, np.cos(values) + 2 * values)


@pytest.mark.parametrize(
    ("start", "dtype", "expected"),
    [
        (0.0, "float32", "float32"),
        (0, "float32", "float32"),
        (0.0, lg.bfloat16, lg.bfloat16),
        (0, "int32", "int32"),
        (0.5, "int32", "float64"),
        (1000, "int8", "int64"),
    ],
)
def test_a_python_number_takes_the_dtype_of_the_data(start, dtype, expected):
    total = lg.scan(lambda c, x: (c + x, None), start, lg.ones(3, dtype=dtype))[0]
    assert (total.dtype, total.item()) == (np.dtype(expected), start + 3)


def test_python_numbers_neither_widen_the_state_nor_lose_their_value():
    ones = lg.ones(3, dtype="float32")
    _, state = lg.scan(lambda c, _: ((c[0] + 0.5, c[1] * (1 + c[0])), None), (0.0, ones), length=3)[0]
    assert_same(state, np.full(3, 1.5 * 2, "float32"))
    assert lg.scan(lambda c, x: (x, c), 0.5, lg.arange(3))[1].tolist() == [0.5, 0, 1]
    assert lg.scan(lambda c, x: (c + x.astype("float64"), None), 0.1, ones)[0].item() == 0.1 + 1 + 1 + 1
    assert lg.scan(lambda c, x: (c + (x > 0), None), 126, ones.astype("int8"))[0].item() == 129
    assert lg.scan(lambda c, _: ([c[1], c[0] + c[1]], None), [0.0, 1.0], length=5)[0].tolist() == [5, 8]


@pytest.fixture
def stored(tmp_path, monkeypatch, pretend):
    """Makes an array on disk that is too large for a scan to hold. Gives it, its values and the reads so far."""
    pretend(1, budget=1 << 20)
    values, reads, read = np.random.default_rng(0).normal(size=(160, 256)), [], ZarrReader.read
    monkeypatch.setattr(ZarrReader, "read", lambda self, region: reads.append(region) or read(self, region))

    def make(rows):
        lg.tensor(values, chunks=(rows, -1)).to_zarr(tmp_path / "x.zarr")
        return lg.from_zarr(tmp_path / "x.zarr"), values, reads

    return make


@pytest.mark.parametrize("rows", [10, 40])
def test_large_xs_is_read_once_and_once_more_for_a_reduction(rows, stored):
    x, values, reads = stored(rows)
    last = lg.scan(lambda c, row: (c * 0.99 + row, None), lg.zeros(256), x - x.mean(0))[0]
    assert_same(last, 0.99 ** np.arange(160)[::-1] @ (values - values.mean(0)))
    assert len(reads) == 2 * 160 // rows


def test_a_loop_invariant_reduction_is_computed_once(stored):
    x, values, reads = stored(40)
    assert_same(lg.scan(lambda c, _: (c + x.mean(0), None), lg.zeros(256), length=50)[0], 50 * values.mean(0))
    assert len(reads) == 4


def test_gradients_pass_held_chunks_and_hoisted_values(stored):
    x, values, _ = stored(40)
    w = lg.full(256, 2.0, requires_grad=True)
    lg.scan(lambda c, row: (c * 0.99 + row * w**2, None), lg.zeros(256), x - x.mean(0))[0].sum().backward()
    assert_same(w.grad, 4 * 0.99 ** np.arange(160)[::-1] @ (values - values.mean(0)))


def test_a_gradient_of_xs_that_cannot_fit_is_refused_by_name(pretend):
    pretend(1, budget=1 << 18)
    w = lg.ones(256, requires_grad=True)
    lg.scan(lambda c, x: (c + x, None), lg.zeros(256), lg.ones((160, 256), chunks=(16, -1)) * w)[0].sum().backward()
    with pytest.raises(lg.MemoryBudgetError, match=r"the gradient of xs.*inside the body"):
        w.grad.compute()


def test_explain_lists_a_scan_and_its_gradient_once():
    w = lg.ones(3, requires_grad=True)
    loss = lg.scan(lambda c, _: (c * w, None), lg.ones(3), length=32)[0].sum()
    loss.backward()
    assert list(lg.explain(loss, w.grad).scans) == [32]
