"""`Trainer(jit=True)` ends exactly as `jit=False` does, though most of its steps run none of the model's Python."""

import array
import copy
import gc
import itertools
import weakref
from contextvars import ContextVar

import dask
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._runtime import repeat
from locograd._runtime.client.runners.resident import ProcessGroup
from locograd._train.jitted import steps
from tests.runtime.faults import kill
from tests.support import eventually, image_loader, leftovers, small_cnn, values_of, write_images

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(50, 5)), RANDOM.integers(0, 3, 50)


@pytest.fixture(params=["in process", pytest.param("on a cluster", marks=pytest.mark.large)])
def anywhere(request):
    if request.param == "on a cluster":
        request.getfixturevalue("client")


@pytest.fixture
def ordinary(monkeypatch):
    """The numbers of the jitted steps that were not repeats."""
    numbers, start = [], steps.start_step

    def noting(run, batches):
        numbers.append(run.optimizer.step_count)
        return start(run, batches)

    monkeypatch.setattr(steps, "start_step", noting)
    return numbers


def trainer_of(jit, *, make=optim.AdamW, loss=nn.functional.cross_entropy, dtype="float64", **options):
    """Options that are functions are called, so that no two runs share an object."""
    lg.random.seed(1)
    model = nn.Sequential(nn.Linear(5, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Dropout(0.2), nn.Linear(40, 3))
    optimizer = make(model.astype(dtype).parameters(), 0.01)
    options = {name: value(optimizer) if callable(value) else value for name, value in options.items()}
    return lg.Trainer(model, optimizer, loss, jit=jit, **{"progress": False, **options})


def loader_of(x=X, y=Y, **options):
    """13 batches, the last of them short."""
    return lg.DataLoader(x, y, **{"batch_size": 4, "shuffle": True, "seed": 0, **options})


def outcome_of(trainer):
    state = trainer.optimizer.state_dict()
    counts = [each.get("step") for part in state.get("optimizers", [state]) for each in part["state"].values()]
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    seen = [getattr(callback, "seen", None) for callback in trainer.callbacks]
    history = trainer.history
    return history.losses, history.epochs, values_of(trainer.model), counts, state["step_count"], rates, seen


def assert_alike(loader=loader_of, length=(("epochs", 2),), **options):
    outcomes = []
    for jit in (False, True):
        trainer = trainer_of(jit, **options)
        trainer.fit(loader(), **dict(length))
        outcomes.append((outcome_of(trainer), lg.random.uniform().item()))
    np.testing.assert_equal(outcomes[1], outcomes[0])


class Doing(lg.callbacks.Callback):
    def __init__(self, actions, waits=True):
        self.actions, self.seen, self._waits = actions, [], waits

    waits = property(lambda self: self._waits)

    def on_step_end(self, run):
        if action := self.actions.get(run.step_count):
            self.seen.append(action(run))


class Rows(lg.metrics.Metric):
    name = "rows"

    def reset(self):
        self.rows, self.total = 0, 0

    def update(self, output, targets):
        self.rows, self.total = self.rows + len(targets), self.total + output.sum()

    def compute(self):
        return float(self.total) / self.rows


class Reading(Rows):
    def update(self, output, targets):
        self.rows, self.total = self.rows + 1, self.total + output.max().item()


def clip_weights(run):
    with lg.no_grad():
        run.model[0].weight.copy_(lg.clip(run.model[0].weight, -0.2, 0.2))


ACTIONS = {
    4: lambda run: setattr(run.optimizer, "lr", 0.1),
    5: lambda run: setattr(run.model[3], "p", 0.5),
    8: lambda run: run.model[4].weight.grad.tolist(),
    11: clip_weights,
    17: lambda run: (run.optimizer.state_dict()["state"][0]["step"], run.metrics[0].compute()),
    20: lambda run: run.model[0].requires_grad_(False) and None,
    23: lambda run: run.model[0].requires_grad_(True) and None,
    30: lambda run: setattr(run, "clip_grad_norm", 0.1),
    28: lambda run: next(iter(copy.deepcopy(run.optimizer).state.values()))["step"],
    33: lambda run: run.metrics[0].compute(),
    36: lambda run: run.stop(),
}
EVERYTHING = {
    "scheduler": lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200),
    "metrics": lambda _: [lg.metrics.Accuracy(), lg.metrics.Loss(), lg.metrics.Loss(nn.CrossEntropyLoss()), Rows()],
    "clip_grad_norm": 0.5,
}


def test_most_steps_are_repeats_and_the_model_runs_once_for_each_shape(anywhere, ordinary):
    runs = []

    def loss(output, labels):
        runs.append(len(labels))
        return nn.functional.cross_entropy(output, labels)

    assert_alike(loss=loss, **EVERYTHING)
    assert len(ordinary) <= 8
    before = len(runs)
    trainer_of(True, loss=loss).fit(loader_of(), epochs=2)
    assert runs[before:] == [4, 2]


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.slow
def test_callbacks_see_and_change_the_same_run(waits, anywhere, ordinary):
    options = {"callbacks": lambda _: [Doing(ACTIONS, waits)], "metrics": lambda _: [lg.metrics.Accuracy()]}
    assert_alike(length={"epochs": 3}, **options)
    assert 10 < len(ordinary) < 30


def halves(parameters, rate):
    parameters = list(parameters)
    return optim.Composite(optim.SGD(parameters[:2], rate, 0.9, 0.5), optim.RAdam(parameters[2:], rate))


@pytest.mark.parametrize(
    "options",
    [
        {"make": halves},
        {"accumulate": 3, "metrics": EVERYTHING["metrics"]},
        {"precision": "float16", "dtype": "float32"},
        {"metrics": lambda _: [Reading()]},
        {"metrics": lambda _: [Rows()], "callbacks": lambda _: [Doing({6: lambda run: run.metrics[0].compute()})]},
        {"scheduler": lambda o: optim.lr_scheduler.ReduceLROnPlateau(o, patience=1), "scheduler_interval": "step"},
        pytest.param(
            {"make": lambda p, _: optim.LBFGS(p, max_iter=2), "length": {"steps": 3}}, marks=pytest.mark.large
        ),
        {"loader": lambda: loader_of(transform=lambda x, y: (x + lg.random.normal(size=x.shape), y))},
    ],
    ids=["composite", "accumulate", "float16", "reading metric", "watched metric", "plateau", "lbfgs", "transform"],
)
@pytest.mark.slow
def test_options(options):
    assert_alike(**{"length": {"epochs": 1}, **options})


def test_a_copy_of_a_weight_that_the_loss_uses_stays_as_it_was():
    losses = []
    for jit in (False, True):
        anchor = lg.zeros((3, 40), "float64")
        follow = Doing({4: lambda run, anchor=anchor: anchor.copy_(run.model[4].weight.detach())})
        trainer = trainer_of(jit, loss=lambda out, _, a=anchor: (out @ a).sum() + out.sum(), callbacks=[follow])
        losses.append(trainer.fit(loader_of(), steps=10).losses)
    assert losses[0] == losses[1]


def test_a_loss_may_follow_the_run():
    losses = []
    for jit in (False, True):
        runs = []
        runs.append(trainer_of(jit, loss=lambda out, _, runs=runs: (out**2).mean() / (1 + runs[0].epoch)))
        losses.append(runs[0].fit(loader_of(batch_size=10), epochs=3).losses)
    assert losses[0] == losses[1]


@pytest.mark.filterwarnings("ignore:a jitted function is recorded at every call")
@pytest.mark.parametrize("source", ["iterator", "generator", "library", "variable", "keys", "lists"])
@pytest.mark.slow
def test_a_loss_may_follow_what_is_outside_its_tensors(source, ordinary):
    def run(jit):
        items, rng, table = itertools.count(1), np.random.default_rng(0), array.array("d", [1])
        variable, keys, lists = ContextVar("rate", default=1), {1: None}, ([None], [None])
        read, change = {
            "iterator": (lambda: next(items), list),
            "generator": (rng.random, list),
            "library": (lambda: table[0], lambda: table.insert(0, 2)),
            "variable": (variable.get, lambda: variable.set(2)),
            "keys": (lambda: min(keys), lambda: keys.update({2: keys.pop(1)})),
            "lists": (lambda: len(lists[0]), lambda: lists[0].append(lists[1].pop())),
        }[source]
        model, callback = nn.Linear(5, 1), Doing({4: lambda _: change()})
        options = {"callbacks": [callback], "progress": False, "jit": jit}
        trainer = lg.Trainer(model, optim.SGD(model.parameters()), lambda out, _: out.sum() * read(), **options)
        return trainer.fit(loader_of(), steps=6).losses

    assert (lg.random.seed(0), run(True)) == (lg.random.seed(0), run(False))
    assert (len(ordinary) == 6) == (source in ("iterator", "generator"))


@pytest.mark.filterwarnings("ignore:a jitted function is recorded at every call")
@pytest.mark.parametrize("kind", ["pure", "lg.random", "NumPy", "logging"])
@pytest.mark.slow
def test_the_backward_of_a_users_op_is_not_frozen(kind, ordinary):
    def run(jit):
        rng, log = np.random.default_rng(0), []
        factor = {
            "pure": lambda grad: 2,
            "lg.random": lambda grad: lg.random.uniform(),
            "NumPy": lambda grad: rng.random(),
            "logging": lambda grad: log.append(grad) or 2,
        }[kind]

        class Noisy(lg.Op):
            signature = "...->..."

            def forward(self, xp, x):
                return x

            def backward(self, grad, out, x):
                return grad * factor(grad)

        lg.random.seed(0)
        model = nn.Linear(5, 1)
        options = {"progress": False, "jit": jit}
        trainer = lg.Trainer(model, optim.SGD(model.parameters()), lambda out, _: Noisy()(out).sum(), **options)
        return trainer.fit(loader_of(), steps=5).losses, len(log)

    assert run(True) == run(False)
    assert (len(ordinary) < 5) == (kind == "pure")


def test_a_callback_may_replace_the_loss():
    swap = {4: lambda run: setattr(run, "loss", lambda output, _: (output**2).mean())}
    assert_alike(length={"steps": 7}, callbacks=lambda _: [Doing(swap)])


@pytest.mark.filterwarnings("ignore:a jitted function is recorded at every call")
@pytest.mark.slow
def test_a_loss_may_read_the_time_that_the_run_has_taken():
    trainer = trainer_of(True, loss=lambda out, _: 0 * out.sum() + trainer.elapsed)
    assert np.all(np.diff(trainer.fit(loader_of(), steps=4).losses) > 0)


def test_a_transform_may_follow_the_run(monkeypatch):
    monkeypatch.setattr(repeat.Repetition, "steps_in_a_message", 4)  # as on a cluster
    losses = []
    for jit in (False, True):
        trainer = trainer_of(jit)
        loader = loader_of(transform=lambda x, y, run=trainer: (x + np.arange(5.0) ** run.step_count % 3 * x**2, y))
        losses.append(trainer.fit(loader, steps=10).losses)
    assert losses[0] == losses[1]


def test_a_model_that_reads_a_value_is_refused():
    with pytest.raises(lg.LocogradError, match="tracers"):
        trainer_of(True, loss=lambda output, _: output.sum() / output.max().item()).fit(loader_of(), steps=1)


@pytest.mark.parametrize(("column", "bad", "message"), [(0, np.nan, "loss is nan at step 10"), (1, 7, "7")])
def test_a_bad_batch_leaves_the_run_at_the_step_before(column, bad, message, anywhere):
    data = [X.copy(), Y.copy()]
    data[column][37] = bad
    outcomes = []
    for jit in (False, True):
        trainer = trainer_of(jit, **EVERYTHING)
        with pytest.raises(lg.LocogradError, match=message):
            trainer.fit(loader_of(*data, shuffle=False), epochs=1)
        outcomes.append((outcome_of(trainer), [metric.compute() for metric in trainer.metrics]))
    assert trainer.step_count == 9
    np.testing.assert_equal(outcomes[1], outcomes[0])


@pytest.mark.large
def test_a_checkpoint_resumes_with_or_without_jit(tmp_path):
    expected = trainer_of(False, **EVERYTHING)
    expected.fit(loader_of(), steps=24)
    for jit, total in ((True, 11), (False, 15), (True, 24)):
        trainer = trainer_of(jit, checkpoint=tmp_path / "run", checkpoint_every=10, **EVERYTHING)
        trainer.fit(loader_of(), steps=total)
    np.testing.assert_equal(outcome_of(trainer), outcome_of(expected))


@pytest.mark.large
@pytest.mark.parametrize("layouts", [{}, {"9.weight": {1: 70}}], ids=["spread", "sharded"])
def test_stored_data_and_weights_in_slices(layouts, client, ordinary, tmp_path):
    write_images(tmp_path / "data")
    outcomes = []
    for jit in (False, True):
        lg.random.seed(1)
        model = small_cnn(dropout=0.1).shard(layouts)
        trainer = lg.Trainer(model, optim.Adam(model.parameters()), nn.CrossEntropyLoss(), progress=False, jit=jit)
        trainer.fit(image_loader(tmp_path / "data", 8, shuffle=True), epochs=2)
        outcomes.append(outcome_of(trainer))
    np.testing.assert_equal(outcomes[1], outcomes[0])
    assert len(ordinary) <= 8


def once(monkeypatch, owner, name, call, action):
    """Runs `action` before one `call` of a method."""
    original, calls = getattr(owner, name), iter(range(1, 1 << 20))

    def method(*arguments):
        if next(calls) == call:
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, method)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.large
def test_after_ctrl_c_the_run_goes_on_from_a_whole_step(client, monkeypatch):
    expected = trainer_of(False, **EVERYTHING)
    expected.fit(loader_of(batch_size=2), epochs=2)
    trainer = trainer_of(True, **EVERYTHING)
    for owner, name, call in ((repeat._Workers, "receive", 2), (repeat.Repetition, "add", 9), (Rows, "update", 7)):
        once(monkeypatch, owner, name, call, interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(loader_of(batch_size=2), epochs=2)
        assert trainer.optimizer.step_count == trainer.step_count == trainer.scheduler.last_epoch
    trainer.fit(loader_of(batch_size=2), epochs=2)
    np.testing.assert_equal(outcome_of(trainer), outcome_of(expected))


@pytest.mark.slow
def test_a_message_has_several_steps_and_nothing_is_left_behind(client, monkeypatch):
    sizes, send = [], ProcessGroup.send_steps

    def noting(group, requests, released):
        sizes.append(len(next(iter(requests.values()))))
        return send(group, requests, released)

    monkeypatch.setattr(ProcessGroup, "send_steps", noting)
    expected = trainer_of(False).fit(loader_of(batch_size=2), epochs=1)
    trainer = trainer_of(True)
    assert trainer.fit(loader_of(batch_size=2), epochs=1) == expected
    assert max(sizes) > 1
    assert {type(each) for each in trainer.model.parameters()} == {nn.Parameter}
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
    eventually(lambda: not any(held for held, _, _ in client.run(leftovers).values()))


@pytest.mark.filterwarnings("ignore:a worker was lost")
@pytest.mark.parametrize(
    ("name", "call", "every"),
    [
        pytest.param("receive", 4, "0s", marks=pytest.mark.faults),
        pytest.param("receive", 4, "1h", marks=pytest.mark.faults),
        pytest.param("claim", 1, "1h", marks=pytest.mark.faults),
        pytest.param("send", 1, "1h", marks=pytest.mark.faults),
    ],
)
def test_a_dead_worker_costs_only_time(name, call, every, three, monkeypatch):
    expected = trainer_of(False, **EVERYTHING)
    expected.fit(loader_of(), epochs=3)
    trainer, victim = trainer_of(True, **EVERYTHING), lg.locales()[0]
    once(monkeypatch, repeat._Workers, name, call, lambda: kill(three, victim))
    with dask.config.set({"locograd.spare-every": every}):
        trainer.fit(loader_of(), epochs=3)
    assert victim.address not in [locale.address for locale in lg.locales()]
    np.testing.assert_allclose(trainer.history.losses, expected.history.losses, rtol=0, atol=1e-8)
    assert trainer.history.epochs == [pytest.approx(figures) for figures in expected.history.epochs]
