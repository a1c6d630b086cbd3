"""What the planner makes of typical programs."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._plan import plan_for
from locograd._plan.partition.merge import merge_groups
from tests.support import plain_step, small_cnn


def classifier_loss(chunks):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    x, y = lg.random.normal(size=(600, 64), chunks={0: chunks}), lg.random.integers(0, 10, 600, chunks=chunks)
    model.load_state_dict({name: value.compute() for name, value in model.state_dict().items()})
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    return model, lg.explain(loss, *(parameter.grad for parameter in model.parameters()))


def test_forward_and_backward_of_a_chunk_are_one_stage(pretend):
    pretend(2)
    _, explanation = classifier_loss(chunks=100)
    assert [stage.ops.count("contract") for stage in explanation.stages if "contract" in stage.ops] == [5]


def test_partial_sums_are_added_on_each_locale_before_they_move(pretend):
    pretend(2)
    (model, few), (_, many) = classifier_loss(chunks=300), classifier_loss(chunks=10)
    assert (few.bytes_moved, few.tasks) == (many.bytes_moved, many.tasks)
    assert 0 <= many.bytes_moved - 4 * model.num_parameters() < 100


def test_scalars_offsets_draws_and_data_are_not_part_of_a_plan(pretend):
    pretend(2)
    model, x = small_cnn(dropout=0.5), lg.tensor(np.ones((50, 1, 8, 8)))
    optimizer = optim.Adam(model.parameters())
    for step in range(6):
        if step == 2:
            misses = plan_for.cache_info().misses
        optimizer.lr = 0.01 / (step + 1)
        plain_step(model, optimizer, (x[step : step + 8] * step).rechunk({0: 4}), np.full(8, step))
    assert plan_for.cache_info().misses == misses


def test_repeated_work_is_done_once_and_elementwise_ops_become_one_kernel():
    x = lg.random.uniform(size=1 << 22).persist()
    [stage] = lg.explain((x * x + x) - lg.sqrt(x * x + x)).stages
    assert stage.ops == ("multiply+add+sqrt+subtract",)


def test_a_slice_computes_only_the_chunks_it_needs(pretend):
    pretend(2)
    x = lg.exp(lg.random.normal(size=1000, chunks=10))
    assert max(stage.chunks for stage in lg.explain(x[25:45].sum()).stages) == 3


def test_explain_prints_stages_traffic_and_memory(pretend):
    pretend(2)
    text = str(lg.explain(lg.ones((1024, 1024), chunks=(512, 1024)).sum(0)))
    assert "locales: 2" in text and "moved between locales: 8.00 kiB" in text and "stage 1 (2 chunks" in text


def test_merging_never_makes_a_cycle():
    random = np.random.default_rng(0)
    for _ in range(200):
        waits_for = [{other for other in range(vertex + 1, 12) if random.random() < 0.12} for vertex in range(12)]
        groups = merge_groups(waits_for, random.integers(1, 1 << 12, 4).tolist(), random.random() < 0.5)
        position = {vertex: i for i, group in enumerate(groups) for vertex in group}
        assert len(groups) < len(position) == 12
        assert all(position[other] < position[vertex] for vertex in position for other in waits_for[vertex])


def test_threads_share_a_stage_and_the_result_repeats_bit_for_bit(pretend):
    pretend(2, threads=3)
    x = lg.random.normal(size=(1000, 500), dtype="float32", chunks={0: 75})
    total = (x * x).sum(0)
    assert lg.explain(total).tasks > 6
    np.testing.assert_allclose(total.compute(), (x.compute().astype(float) ** 2).sum(0), rtol=1e-5)
    assert all((total.compute() == total.compute()).all() for _ in range(2))


LOSSES = {
    "masked and smoothed": (lambda u: lg.nanmean(u**2) + (lg.diff(u, axis=0) ** 2).mean(), 1),
    "periodic": (lambda u: ((lg.roll(u, 1, 0) + lg.roll(u, -1, 0) + lg.roll(u, 1, 1) - 3 * u) ** 2).mean(), 1),
    "padded": (lambda u: (lg.pad(u, ((1, 1), (0, 0), (0, 0)), "wrap") ** 2).mean(), 1),
    "means of groups": (lambda u: (u.reshape(-1, 32, 256, 128).mean(1) ** 2).mean(), 1),
    "mirrored": (lambda u: (u * lg.flip(u, 0).detach()).mean(), 4),  # each side, forward and backward
    "anomalies": (lambda u: ((u - u.mean(0)) ** 2).mean(), 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(64, 256, 128), (512, 64, 64)])
@pytest.mark.parametrize("name", LOSSES)
def test_typical_losses_over_4_gib_stream_in_few_passes(name, chunks, pretend):
    pretend(2, budget=128 << 20)
    (loss_of, passes), scale = LOSSES[name], lg.ones((), "float32", requires_grad=True)
    loss = loss_of(lg.random.uniform(size=(32_768, 256, 128), dtype="float32", chunks=chunks) * scale)
    loss.backward()
    explanation = lg.explain(loss, scale.grad)
    assert explanation.peak_memory < (4 << 30) / 8
    assert sum(stage.chunks for stage in explanation.stages if "random_bits" in stage.ops) <= passes * 512
