"""Averaged models: their values, what they hold on to, and what a failure leaves."""

import gc
import pickle

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._graph import Node
from locograd._plan import plan_for
from locograd.optim import _update
from locograd.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, get_swa_multi_avg_fn, update_bn
from tests.runtime.faults import kill
from tests.support import assert_same, leftovers, plain_step, values_of

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 4)), RANDOM.integers(0, 3, 12)


def network():
    lg.random.seed(1)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    return model.shard({"1.weight": ((1, 2), (4,))})


def train(model, averaged, steps):
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        plain_step(model, optimizer, X, Y)
        averaged.update_parameters(model)


def assert_same_values(found, expected):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert_same(value, expected[name])


def test_the_average_is_the_mean_of_the_steps_and_resumes(anywhere, tmp_path):
    model, seen = network(), []
    averaged = AveragedModel(model)
    for step in range(4):
        train(model, averaged, 1)
        seen.append(values_of(model))
        if step == 1:
            averaged.save(tmp_path / "average")
            (averaged := AveragedModel(network())).load(tmp_path / "average")
    means = {name: np.mean([each[name] for each in seen], 0) for name, _ in model.named_parameters()}
    assert_same_values(values_of(averaged.module), seen[-1] | means)
    assert (averaged.n_averaged.item(), averaged.module[1].weight.chunks) == (4, ((1, 2), (4,)))


@pytest.mark.parametrize("steps", [10, pytest.param(500, marks=pytest.mark.large)])
def test_later_updates_fetch_plan_and_hold_no_more(steps, client, monkeypatch):
    def cost():
        gc.collect()
        return sum(type(each) is Node for each in gc.get_objects()), plan_for.cache_info().misses

    def noting(fetch, *rest, **options):
        fetched.append(len(fetch))
        return start(fetch, *rest, **options)

    model, fetched, start = network(), [], _update.start
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    train(model, averaged, 5)
    early, held = cost(), max(client.run(leftovers).values())[0]
    monkeypatch.setattr(_update, "start", noting)
    train(model, averaged, steps)
    assert cost() == early
    assert max(client.run(leftovers).values())[0] <= 2 * held  # the last step's values may await their release
    assert fetched[1::2] == [0] * steps  # the others are the optimizer's


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_dead_worker_does_not_change_the_average(three):
    outcomes = []
    for dies in (False, True):
        model = network()
        train(model, averaged := AveragedModel(model), 3)
        if dies:
            kill(three, lg.locales()[1])
        train(model, averaged, 3)
        outcomes.append(values_of(averaged))
    assert_same_values(*outcomes)


def test_a_jitted_trainers_callback_averages_every_step():
    class Averaging(lg.callbacks.Callback):
        def on_step_end(self, run):
            averaged.update_parameters(run.model)

    model = network()
    train(model, expected := AveragedModel(model), 6)
    averaged = AveragedModel(model := network())
    options = {"callbacks": [Averaging()], "jit": True, "progress": False}
    trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.1), nn.functional.cross_entropy, **options)
    trainer.fit(lg.DataLoader(np.tile(X, (6, 1)), np.tile(Y, 6), batch_size=12), epochs=1)
    assert_same_values(values_of(averaged), values_of(expected))


def test_small_changes_add_up_in_a_half_type_and_are_saved():
    model = nn.Linear(1, 1, bias=False, dtype=lg.bfloat16)
    model.weight.data = lg.ones((1, 1), lg.bfloat16)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    averaged.update_parameters(model)
    model.weight.data = 2 * model.weight.detach()
    for _ in range(8):
        averaged.update_parameters(model)
        state, averaged = averaged.state_dict(), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
        averaged.load_state_dict(state)
    assert_same(averaged.module.weight, np.full((1, 1), 2 - 0.999**8, lg.bfloat16), 0)
    averaged.load_state_dict({"n_averaged": 1, "module.weight": [[3.0]]})
    averaged.update_parameters(model)
    assert_same(averaged.master_weight_0, np.full((1, 1), 2.999, "float32"), 1e-6)


def test_an_unchanged_parameter_shares_its_memory_with_its_average():
    model = nn.Sequential(nn.Linear(4, 100).requires_grad_(False), nn.Linear(100, 3))
    plain_step(model, optim.SGD(model.parameters()), X, Y)
    train(model, averaged := AveragedModel(model), 3)
    assert averaged.module[0].weight._node.payload is model[0].weight._node.payload is not None


def test_constant_buffers_stay_exact():
    def with_buffers():
        model = nn.Module()
        for name, value in constants.items():
            model.register_buffer(name, value)
        return model

    constants = {"mask": np.array([0, -np.inf]), "ids": np.array([7, 2**60 + 1]), "flags": np.array([True, False])}
    model = with_buffers()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    averaged.update_parameters(model)
    averaged.update_parameters(with_buffers())
    for name, value in constants.items():
        assert_same(getattr(averaged.module, name), value, 0)


def test_a_pickled_function_averages_a_list_in_place():
    averages = [lg.ones(2), lg.ones((), complex)]
    pickle.loads(pickle.dumps(get_swa_multi_avg_fn()))(averages, [lg.full(2, 5.0), lg.tensor(1 + 4j)], 3)
    assert [each.tolist() for each in averages] == [[2, 2], 1 + 1j]


def test_an_update_that_fails_changes_nothing():
    def fails_later(averages, others, count):
        averages[0].copy_(others[0])
        raise KeyboardInterrupt

    model = network()
    train(model, averaged := AveragedModel(model, multi_avg_fn=fails_later), 1)
    before = values_of(averaged)
    with pytest.raises(KeyboardInterrupt):
        train(model, averaged, 1)
    assert_same_values(values_of(averaged), before)


def test_update_bn_gives_the_mean_statistics_and_restores_the_modes(anywhere):
    model = network()
    model(X + 5)
    model[0].eval()
    update_bn(lg.DataLoader(X, Y, batch_size=4), model)
    assert_same(model[0].running_mean, X.mean(0))
    assert_same(model[0].running_var, X.reshape(3, 4, 4).var(1, ddof=1).mean(0))
    assert (model.training, model[0].training, model[0].momentum) == (True, False, 0.1)


@pytest.mark.parametrize(("batches", "message"), [([], "no batches"), ([X, X[0]], "is not")])
def test_update_bn_keeps_the_statistics_if_it_fails(batches, message):
    model = network()
    model(X + 5)
    before = values_of(model.eval())
    with pytest.raises(lg.LocogradError, match=message):
        update_bn(batches, model)
    assert_same_values(values_of(model), before)
    assert (model.training, model[0].momentum) == (False, 0.1)


def twice(model, **options):
    averaged = AveragedModel(model, **options)
    for _ in range(2):
        averaged.update_parameters(model)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: AveragedModel(m.parameters()), "takes a locograd module"),
        (lambda m: AveragedModel(m, avg_fn=max, multi_avg_fn=max), "not both"),
        (lambda m: AveragedModel(m, avg_fn=get_ema_multi_avg_fn()), "goes in multi_avg_fn"),
        (lambda m: AveragedModel(m, avg_fn=0.99), "is a function"),
        (lambda m: get_ema_multi_avg_fn(1.5), "decay"),
        (lambda m: AveragedModel(m).update_parameters(nn.Linear(2, 2, bias=False)), "has 1 parameters"),
        (lambda m: AveragedModel(m).update_parameters(nn.Linear(3, 2)), r"weight has shape \(2, 3\)"),
        (lambda m: twice(m, avg_fn=lambda *_: None), "must return"),
        (lambda m: twice(m, multi_avg_fn=lambda averages, others, _: others), "in place"),
    ],
)
def test_bad_arguments_are_refused_by_name(use, message):
    with pytest.raises(lg.LocogradError, match=message):
        use(nn.Linear(2, 2))
