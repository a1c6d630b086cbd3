"""`jit` gives what the plain function gives, effects included, and runs its Python once."""

import copy
import dataclasses
import gc
import logging
import sys
import threading
import weakref
from collections import UserDict, defaultdict, namedtuple
from contextvars import ContextVar
from functools import cache, partial
from types import MappingProxyType, ModuleType, SimpleNamespace

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import locograd as lg
from locograd import nn
from locograd._transforms.jitting import function

X = np.random.default_rng(0).normal(size=(6, 3))
SCALE = 2.0
Pair = namedtuple("Pair", "first second")


def counted(f, **options):
    """A jitted `f`, and a list with an item for each time that its Python ran."""
    runs = []

    def noted(*arguments, **named):
        runs.append(1)
        return f(*arguments, **named)

    return lg.jit(noted, **options), runs


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 1)).double()


def assert_same_state(a, b):
    for (name, x), y in zip(a.state_dict().items(), b.state_dict().values(), strict=True):
        assert_allclose(x.compute(), y.compute(), rtol=1e-12, atol=1e-14, err_msg=name)


def test_it_records_once_for_each_shape_dtype_and_chunking():
    f, runs = counted(lambda x: lg.sin(x).sum(0))
    inputs = [X, X + 1, lg.tensor(X * 2), X[:4], X.astype("float32"), lg.tensor(X, chunks=(4, 2)), X[2:]]
    for x in inputs:
        assert_allclose(f(x).compute(), np.sin(np.asarray(x)).sum(0), rtol=1e-5)
    assert len(runs) == 4


def test_arguments_and_results_nest():
    @dataclasses.dataclass
    class Result:
        total: object
        label: str

    @lg.jit
    def f(tree, *, shift, label):
        return {"pair": Pair(tree["a"][0] + shift, [tree["a"][1].second, None]), "result": Result(tree["b"] * 2, label)}

    for shift, label in ((1.0, "x"), (5.0, "x"), (2.0, "y")):
        out = f({"a": (X, Pair(None, X * shift)), "b": shift}, shift=shift, label=label)
        assert_array_equal(out["pair"].first.compute(), X + shift)
        assert_array_equal(out["pair"].second[0].compute(), X * shift)
        assert (out["pair"].second[1], out["result"].total.item(), out["result"].label) == (None, 2 * shift, label)


def test_python_numbers_are_inputs_and_stay_weakly_typed():
    f, runs = counted(lambda x, rate, n: x * (1 - rate / 2) + -n)
    for rate, n in ((0.1, 1), (0.7, 2)):
        x = X.astype("float32")
        assert_array_equal(f(x, rate, n).compute(), x * (1 - rate / 2) + -n, strict=True)
    assert len(runs) == 1


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "axis"}])
def test_a_static_argument_is_static_by_position_and_by_name(option):
    f = lg.jit(**option)(lambda x, axis: x.sum(axis))
    assert_allclose(f(X, 0).compute(), X.sum(0))
    assert_allclose(f(X, axis=1).compute(), X.sum(1))


@pytest.mark.parametrize("option", [{"static_argnums": 2}, {"static_argnames": "y"}, {"static_argnums": "x"}])
def test_a_static_argument_must_exist(option):
    with pytest.raises(lg.LocogradError, match="jit"):
        lg.jit(lambda x: x, **option)


@pytest.mark.slow
def test_labels_are_kept_and_are_part_of_the_key():
    xarray = pytest.importorskip("xarray")
    f = lg.jit(lambda a: (a * 2).sel(k="b"))
    for labels in ("abc", "bca"):
        out = f(xarray.DataArray(X, dims=("row", "k"), coords={"k": list(labels)}))
        assert out.dims == ("row",)
        assert_array_equal(out.data.compute(), 2 * X[:, labels.index("b")])


@pytest.mark.parametrize("outer", [lambda f: f, lg.jit], ids=["plain", "jitted"])
def test_it_nests_with_the_transforms_in_either_order(outer):
    f = lg.jit(lambda x: (lg.jit(lg.sin)(x) * x).sum())
    slope, curvature = np.sin(X) + X * np.cos(X), 2 * np.cos(X) - X * np.sin(X)
    assert_allclose(outer(lg.grad(f))(X).compute(), slope)
    value, gradient = outer(lg.value_and_grad(f))(X)
    assert_allclose([value.item(), gradient.compute().sum()], [(np.sin(X) * X).sum(), slope.sum()])
    assert_allclose(outer(lambda x: lg.jvp(f, (x,), (x,))[1])(X).item(), (slope * X).sum())
    assert_allclose(outer(lg.grad(lambda x: lg.jit(lg.grad(f))(x).sum()))(X).compute(), curvature)
    scanned = outer(lambda x: lg.scan(lambda total, row: (total + f(row), None), 0.0, x)[0])
    assert_allclose(lg.grad(scanned)(X).compute(), slope)
    x = lg.tensor(X, requires_grad=True)
    outer(lg.checkpoint(f))(x).backward()
    assert_allclose(x.grad.compute(), slope)


@pytest.mark.slow
def test_a_long_scan_is_still_run_in_blocks():
    f = lg.jit(lambda x: lg.scan(lambda c, _: (c * 0.999 + 1, None), x, length=3000)[0])
    assert_allclose(lg.grad(f)(1.0).item(), 0.999**3000)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_training_loop_is_the_plain_one(backward_inside):
    def train(model, wrap):
        def loss_of(x):
            loss = (model(x) ** 2).mean()
            if backward_inside:
                optimizer.zero_grad()
                loss.backward()
            return loss

        lg.random.seed(1)
        optimizer, (f, runs), losses = lg.optim.Adam(model.parameters(), 0.1), wrap(loss_of), []
        for step in range(4):
            loss = f(lg.tensor(X + step))
            if not backward_inside:
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return [*losses, lg.random.uniform().item()], len(runs)

    model = network()
    plain, twin = copy.deepcopy(model), model
    expected, (found, runs) = train(plain, lambda f: (f, ()))[0], train(twin, counted)
    assert_allclose(found, expected, rtol=1e-9)
    assert_allclose(twin[1].running_var.compute(), plain[1].running_var.compute(), rtol=1e-9)
    assert runs == 1 + backward_inside  # the first call finds no gradients to clear


def test_gradients_add_up_and_reach_only_what_was_used():
    a, b, c = (lg.tensor(2.0, requires_grad=True) for _ in range(3))
    f = lg.jit(lambda: (a * c.detach(), b * b))
    f()[0].backward()
    lg.jit(lambda: (a * a * c.detach()).backward())()
    lg.jit(lambda: a * c.detach())().backward()
    assert (a.grad.item(), b.grad, c.grad) == (2 + 8 + 2, None, None)


def test_draws_are_fresh_and_are_the_plain_functions():
    def noisy(x):
        rows = lg.scan(lambda c, row: (c, row + lg.random.normal(size=3)), 0, x)[1]
        return nn.functional.dropout(rows, 0.5) + lg.random.uniform()

    def run(f):
        lg.random.seed(3)
        inside = lg.scan(lambda c, _: (c, f(lg.tensor(X))), 0, length=2)[1]
        return np.array([f(lg.tensor(X)).compute(), f(lg.tensor(X)).compute(), *inside.compute()])

    found = run(lg.jit(noisy))
    assert_array_equal(found, run(noisy))
    assert len({draw.tobytes() for draw in found}) == 4


def test_modes_and_options_are_followed():
    model = network()
    plain, (f, runs) = copy.deepcopy(model), counted(model)
    changes = [
        lambda m: None,
        lambda m: setattr(m[2], "p", 0.6),
        lambda m: m.eval(),
        lambda m: m.requires_grad_(False),
        lambda m: m.float(),
        lambda m: m[0].register_forward_hook(lambda *call: call[2] * 2),
    ]
    for change in changes:
        outputs = []
        for each, call in ((plain, plain), (model, f)):
            change(each)
            lg.random.seed(2)
            outputs.append(call(X))
        assert outputs[0].requires_grad == outputs[1].requires_grad
        assert_allclose(outputs[1].compute(), outputs[0].compute(), rtol=1e-6, strict=True)
    assert len(runs) == len(changes)
    assert_same_state(model, plain)


def test_other_libraries_and_pickling_are_no_obstacle():
    default_rng, log = np.random.default_rng, logging.getLogger(__name__)
    f = lg.jit(lambda x: log.debug("recording") or x + default_rng(0).random())
    for each in (f, cloudpickle.loads(cloudpickle.dumps(f))):
        assert each(1.0).item() == 1 + default_rng(0).random()


@pytest.mark.large
def test_export_sees_through_a_jitted_forward(tmp_path):
    pytest.importorskip("onnx")

    class Model(nn.Linear):
        forward = lg.jit(nn.Linear.forward)

    model, x = Model(3, 2), X.astype("float32")
    lg.onnx.export(model, x, tmp_path / "model.onnx")
    assert_allclose(lg.onnx.load(tmp_path / "model.onnx")(2 * x).compute(), model(2 * x).compute(), rtol=1e-5)


def test_it_may_call_a_function_that_was_recorded_earlier():
    inner = lg.jit(lambda x: x * 2 + X)
    assert_array_equal(inner(X).compute(), lg.jit(lambda x: inner(x))(X).compute())


def test_grad_mode_is_followed():
    w = lg.tensor(1.0, requires_grad=True)
    f = lg.jit(lambda: w * 2)
    with lg.no_grad():
        assert not f().requires_grad
    assert f().requires_grad


def test_nothing_that_it_closes_over_is_frozen(monkeypatch):
    w, array, options = lg.tensor(1.0), np.ones(()), SimpleNamespace(terms=[0.0])
    f, runs = counted(partial(lambda x: x * w * SCALE * array + options.terms[0], 1.0))
    assert f().item() == 2
    w += 1
    assert f().item() == 4
    w = lg.tensor(3.0)
    assert (f().item(), len(runs)) == (6, 1)
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    assert f().item() == 3
    array += 1
    assert f().item() == 6
    options.terms[0] = 0.5
    assert f().item() == 6.5


class Options(dict):
    pass


class Rate(float):
    pass


class Scaled(namedtuple("Scaled", "value")):
    def scaled(self):
        return self.value * SCALE


@pytest.mark.parametrize("make", [Options, threading.local, lambda: lambda: None, lambda: ModuleType("settings")])
def test_an_attribute_is_followed_whatever_has_it(make):
    holder, f = make(), lg.jit(lambda x, holder: x * holder.rate)
    for holder.rate in (2.0, 3.0, Rate(4), Rate(5)):
        assert f(1.0, holder).item() == holder.rate


def test_what_is_reached_indirectly_is_followed(monkeypatch):
    entries, layer, variable, module = {}, nn.Dropout(), ContextVar("rate"), ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", module)
    get, proxy, wrapped, weak, one = entries.get, MappingProxyType(entries), UserDict(), weakref.ref(layer), Scaled(1)

    def imported():
        from my_settings import rate

        return rate

    sources = [lambda: get("rate"), lambda: proxy["rate"], lambda: wrapped["rate"], lambda: weak().p]
    sources += [variable.get, imported, one.scaled, lambda: one.scaled()]
    functions = [lg.jit(lambda x, source=source: x * source()) for source in sources]
    for rate in (0.25, 0.5):
        entries["rate"] = wrapped["rate"] = layer.p = module.rate = rate
        variable.set(rate)
        monkeypatch.setitem(globals(), "SCALE", rate)
        assert [f(1.0).item() for f in functions] == [rate] * len(sources)


def test_schedulers_and_metrics_are_followed():
    def run(wrap):
        optimizer, accuracy = lg.optim.SGD([lg.tensor(1.0, requires_grad=True)], 1.0), lg.metrics.Accuracy()
        scheduler, loss = lg.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), lg.metrics.Loss(nn.MSELoss())

        @wrap
        def f(x, labels):
            accuracy.update(x, labels)
            loss.update(x, x * 0)
            return x.sum() * scheduler.get_last_lr()[0]

        found, step = [], wrap(lambda: scheduler.step())
        for label in (0, 1, 1, 2):
            found.append(f(X + label, np.full(6, label)).item())
            step()
        return [*found, accuracy.compute(), loss.compute(), scheduler.last_epoch]

    assert_allclose(run(lg.jit), run(lambda f: f))


def test_a_total_is_not_taken_for_a_counter():
    state = SimpleNamespace(total=0.0, totals=defaultdict(float))

    @lg.jit
    def add(x):
        state.total += x
        state.totals["x"] += x

    for start in (0.0, 10.0, 20.0):
        state.total = state.totals["x"] = start
        add(1.0)
        add(2.0)
        assert (state.total.item(), state.totals["x"].item()) == (start + 3, start + 3)


def test_what_a_base_class_reads_is_not_taken_for_a_counter():
    class Opening(nn.LeakyReLU):
        def forward(self, x):
            self.negative_slope += 0.25
            return super().forward(x)

    f = lg.jit(Opening(0.0))
    assert [f(lg.tensor(-4.0)).item() for _ in range(3)] == [-1, -2, -3]


def test_a_write_to_a_closed_over_array_happens_at_each_call():
    flags = np.zeros(1)
    f = lg.jit(lambda x: flags.fill(1) or x)
    for _ in range(2):
        flags[:] = 0
        f(1.0)
        assert flags[0] == 1


def test_writes_and_assignments_happen_at_each_call():
    class Cell(nn.Module):
        def __init__(self):
            self.register_buffer("total", lg.zeros(()))
            self.state, self.log, self.calls, self.step = None, [], 0, 0

        @lg.jit
        def forward(self, x):
            self.calls += 1
            self.total = self.total + x[0]
            self.state = (x,) if self.state is None else (self.state[0] * x,)
            self.log.append(x.sum())
            x[1] += 1

    cell, x = Cell(), lg.tensor([2.0, 0.0])
    for _ in range(4):
        cell(x)
    assert (x.tolist(), cell.total.item(), [each.item() for each in cell.log]) == ([2, 4], 8, [2, 3, 4, 5])
    assert cell.state[0].tolist() == [16, 6]  # the first state was `x` itself
    assert cell.calls < 4
    assert [name for name, _ in cell.named_buffers()] == ["total"]


def test_a_count_that_the_function_reads_goes_on():
    state = SimpleNamespace(step=0)

    @lg.jit
    def f(x):
        state.step += 1
        return x * state.step

    assert [f(1.0).item() for _ in range(3)] == [1, 2, 3]


def test_a_loop_of_calls_stays_flat():
    w = lg.tensor(np.zeros(100), requires_grad=True)

    @lg.jit
    def descend(velocity):
        w.grad = None
        (loss := ((w - 1) ** 2).sum()).backward()
        with lg.no_grad():
            w[...] -= 0.1 * w.grad
        return loss, velocity + 1

    velocity = lg.zeros(100)
    for _ in range(5):
        loss, velocity = descend(velocity)
    assert max(w._node.depth, velocity._node.depth) < 6
    assert_allclose([loss.item(), w.compute()[0], velocity.compute()[0]], [100 * 0.8**8, 1 - 0.8**5, 5])


hidden, batches = cache(lambda: lg.ones(3)), lg.DataLoader(X, batch_size=2)
REFUSED = {
    "tracers": [lambda x, m: x.sum().item(), lambda x, m: x if x[0, 0] else -x, lambda x, m: m.bias.tolist()],
    "static_argnums": [lambda x, m: x[x > 0], lambda x, m: lg.random.uniform().item(), lambda x, m: x.persist()],
    "Trainer": [lambda x, m: (m(x).sum().backward(), lg.optim.SGD(m.parameters()).step())],
    "seed": [lambda x, m: lg.random.seed(0)],
    "requires_grad": [lambda x, m: m.requires_grad_(False)],
    "cannot find": [lambda x, m: x * hidden(), lambda x, m: hidden().fill(0), lambda x, m: next(iter(batches))],
    "would not see this change": [lambda x, m: x.fill(0)],
    "new Linear": [lambda x, m: setattr(m, "inner", nn.Linear(1, 1))],
}


@pytest.mark.parametrize(("cause", "f"), [(cause, f) for cause, functions in REFUSED.items() for f in functions])
def test_what_cannot_be_repeated_is_refused_and_leaves_no_trace(cause, f):
    model, _ = nn.Linear(3, 1), hidden()
    expected = model(X).compute()
    with pytest.raises(lg.LocogradError, match=cause):
        lg.jit(f)(X, model)
    assert_array_equal(model(X).compute(), expected)
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [(True, None)] * 2


def test_a_write_to_a_view_and_a_backward_beyond_the_arguments_are_refused():
    x = lg.tensor(X, requires_grad=True)
    with pytest.raises(lg.LocogradError, match="pass leaves"):
        lg.jit(lambda y: y.sum().backward())(x * 2)
    whole = lg.tensor(X)
    with pytest.raises(lg.LocogradError, match="view"):
        lg.jit(lambda row: row.fill(0))(whole[0])


def test_the_cache_is_bounded_and_holds_no_data(monkeypatch):
    monkeypatch.setattr(function, "_MOST_RECORDINGS", 2)
    f, runs = counted(lambda model, x: (model(x), model, x))
    model, x = nn.Linear(30, 30), lg.tensor(np.ones((4, 30)))
    f(model, x)
    held = [weakref.ref(each) for each in (model, model.weight, model.weight._node, x._node.payload)]
    del model, x
    gc.collect()
    assert [each() for each in held] == [None] * 4
    with pytest.warns(UserWarning, match="recorded over"):
        for rows in (4, 5, 6, 4):
            f(nn.Linear(30, 30), np.ones((rows, 30)))
    assert len(runs) == 4


@pytest.mark.slow
def test_a_call_runs_no_dask_task(client):
    model, f = nn.Linear(3, 40), lg.jit(lambda model, x: model(x))
    tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    with lg.no_grad():
        assert_array_equal(f(model, X).compute().shape, (6, 40))
    f(model, X).compute()
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == tasks


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_new_models_weights_are_drawn_once_and_keep_their_values(is_trained):
    layer = nn.Linear(3, 40, dtype="float64").requires_grad_(is_trained)
    weight, bias = lg.compute(layer.weight, layer.bias)

    def draws():
        return any("random_bits" in stage.ops for stage in lg.explain(layer(X)).stages)

    assert draws()
    with lg.no_grad():
        assert_allclose(lg.jit(layer)(X).compute(), X @ weight.T + bias)
    assert not draws()
    assert_array_equal(layer.weight.compute(), weight)
    assert layer.weight.requires_grad == is_trained and layer.weight.is_leaf
