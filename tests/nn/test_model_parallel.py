"""Models sharded across locales: the same results, and weights that stay where they are."""

import gc
import runpy
from pathlib import Path

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd._runtime.dask.adapter import service_of
from locograd.nn.functional import cross_entropy
from tests.support import assert_same, eventually, peak_resident_bytes, plain_step

TOKENS = np.random.default_rng(0).integers(0, 23, (2, 14))
EXAMPLE = Path(__file__).parents[2] / "examples" / "model_parallel.py"


class Tied(nn.Module):
    def __init__(self, vocabulary=23, width=6, hidden=10):
        self.table = nn.Embedding(vocabulary, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens):
        x = self.table(tokens)
        return (x + self.down(lg.tanh(self.up(x)))) @ self.table.weight.T


def place_layers(model):
    first, *_, last = lg.locales()
    model.up.to(last)
    model.down.to(first)
    model.table.shard({"weight": {0: 12}}).to([last, first])
    return model


LAYOUTS = {
    "rows": lambda model: model.shard({"*": {0: 4}}),
    "columns and blocks": lambda model: model.shard({"*.weight": {1: 4}, "up.weight": ((3, 0, 7), (1, 5))}),
    "layers": place_layers,
}


def trained(lay_out, by_trainer=False):
    lg.random.seed(1)
    model = lay_out(Tied()).astype("float64")
    optimizer, loader = optim.Adam(model.parameters(), lr=0.05), lg.DataLoader(*TOKENS, batch_size=7, shuffle=True)
    if by_trainer:
        losses = lg.Trainer(model, optimizer, cross_entropy, progress=False).fit(loader, epochs=2).losses
    else:
        losses = [plain_step(model, optimizer, *batch).item() for _ in range(2) for batch in loader]
    return np.array(losses), model, optimizer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_gives_the_same_losses_sharded_or_whole(layout, request):
    expected, whole, _ = trained(lambda model: model)
    request.getfixturevalue("client")
    losses, model, optimizer = trained(LAYOUTS[layout], by_trainer=layout != "rows")
    assert_same(losses, expected)
    assert_same(model.up.weight, whole.up.weight.compute())
    for parameter, fresh in zip(model.parameters(), LAYOUTS[layout](Tied()).parameters(), strict=True):
        for tensor in (parameter, optimizer.state[parameter]["exp_avg_sq"]):
            assert (tensor.chunks, tensor.locales) == (fresh.chunks, fresh.locales)


class Recurrent(nn.Module):
    def __init__(self):
        self.gru, self.head = nn.GRU(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.gru(x)[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Conv1d(4, 6, 2), nn.BatchNorm1d(6), nn.ReLU(), nn.Conv1d(6, 4, 2)),
        lambda: nn.Sequential(nn.TransformerBlock(4, 2), nn.Linear(4, 4)),
        Recurrent,
    ],
    ids=["convolutions", "transformer", "recurrent"],
)
def test_other_kinds_of_layer_can_be_sharded_and_placed(build, several_locales):
    locales, losses = several_locales(4), []
    x = lg.tensor(np.random.default_rng(0).normal(size=(4, 4, 4)), chunks={0: 2})
    for layout in ("whole", "sharded", "placed"):
        lg.random.seed(0)
        model = build().astype("float64")
        if layout == "sharded":
            model.shard({name: {0: -(-len(p) // 2)} for name, p in model.named_parameters()})
        for child, locale in zip(model.children(), locales if layout == "placed" else (), strict=False):
            child.to(locale)
        plain_step(model, optim.SGD(model.parameters(), lr=0.1), x, 1, lambda y, target: ((y - target) ** 2).mean())
        losses.append((model(x) ** 2).mean().item())
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-12)


def bytes_held(dask_worker):
    resident = [array for context in service_of(dask_worker).contexts.values() for array in context.held.values()]
    computed = [array for bundle in list(dask_worker.data.values()) for array in bundle.values()]
    return sum({id(array): array.nbytes for array in resident + computed}.values())


@pytest.mark.parametrize("layout", ["weights", pytest.param("layers", marks=pytest.mark.large)])
def test_each_worker_holds_its_share_of_a_model_that_exceeds_its_budget(layout, client, monkeypatch):
    example, machine_of = runpy.run_path(str(EXAMPLE)), dispatch.machine_of
    model = example["build"](width=60, depth=6)
    example["shard_weights"](model, 60) if layout == "weights" else example["place_layers"](model)
    total = 3 * 4 * model.num_parameters()
    monkeypatch.setattr(dispatch, "machine_of", lambda locales: machine_of(locales)._replace(budget=total - 1))
    optimizer, x = optim.Adam(model.parameters()), lg.ones((4, 32), "float32", chunks={0: 2})
    losses = [plain_step(model, optimizer, x, np.zeros(4, int)).item() for _ in range(2)]
    assert losses[1] < losses[0]
    optimizer.zero_grad()
    gc.collect()
    eventually(lambda: all(0.4 * total < held < 0.6 * total for held in client.run(bytes_held).values()))


def test_a_trained_model_and_its_optimizer_can_be_laid_out_anew(several_locales):
    several_locales(3)
    runs = []
    for lay_out in (lambda model: model, lambda model: place_layers(LAYOUTS["rows"](model))):
        _, model, optimizer = trained(lambda model: model)
        cross_entropy(model(TOKENS[0]), TOKENS[1]).backward()
        lay_out(model)
        optimizer.step()
        runs.append(plain_step(model, optimizer, *TOKENS).item())
    assert runs[0] == pytest.approx(runs[1], rel=1e-12)
    assert optimizer.state[model.up.weight]["exp_avg"].chunks == ((4, 4, 2), (6,))


def test_the_layout_survives_loading_and_casting(several_locales):
    locales = several_locales(3)
    model, other = place_layers(LAYOUTS["rows"](Tied())), Tied()
    before = [(p.chunks, p.locales) for p in model.parameters()]
    for state in (other.state_dict(), {name: value.compute() for name, value in other.state_dict().items()}):
        model.load_state_dict(state)
        assert [(p.chunks, p.locales) for p in model.astype("float64").parameters()] == before
        assert_same(model.up.weight, other.up.weight.compute().astype("float64"))
    assert model.up(np.ones(6)).locales == [locales[2]]
    assert model.to(None).up(np.ones(6))._node.spec.locales is None


@pytest.mark.parametrize(
    "layouts",
    [
        {"*.weight": {0: 1024}},
        {"*.weight": {1: 1024}},
        {"*.weight": {0: 1024}, "down.weight": {1: 1024}},
        {"*.weight": (2048, 1024)},
        {"*.weight": {0: 2048}},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [2, 8])
def test_sharded_weights_and_their_gradients_neither_move_nor_exist_whole(layouts, rows, several_locales):
    several_locales(4)
    model, tokens = Tied(4096, 4096, 4096).shard(layouts), lg.arange(8, chunks=rows)
    cross_entropy(model(tokens), tokens).backward()
    plan = lg.explain(*(p - 0.1 * p.grad for p in model.parameters()))
    assert plan.bytes_moved < model.up.weight.nbytes // 8  # less than any locale's part of one weight


def test_a_layers_weights_stay_on_its_locale_even_if_its_input_is_larger(several_locales):
    first, second, _ = several_locales(3)
    model = nn.Sequential(nn.Linear(64, 64, bias=False).to(first), nn.ReLU(), nn.Linear(64, 4096, bias=False))
    model[2].weight = nn.Parameter(model[2].weight, locale=second)
    model.append(nn.Linear(4096, 4, bias=False).to(first))
    model(lg.ones((100, 64), "float32", locale=first)).sum().backward()
    there_and_back = 2 * 100 * (64 + 4096) * 4
    assert lg.explain(*(p.grad for p in model.parameters())).bytes_moved == there_and_back


def test_a_table_larger_than_a_locale_is_never_built_whole(several_locales):
    several_locales(4, memory=8 << 30)
    table = nn.Embedding(16_000_000, 128, padding_idx=0).shard({"weight": {0: 500_000}})
    table(lg.arange(64, chunks=16) * 250_000).sum().backward()
    plan = lg.explain(table.weight - table.weight.grad)
    assert plan.peak_memory < 0.6 * table.weight.nbytes and plan.bytes_moved < 1 << 20


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"up.*": 2, "uq.*": 2}, r"'uq.\*' matches no parameter. There are: table.weight, up.weight"),
        ({"*": {1: 2}}, r"up.bias, of shape \(10,\), cannot be chunked so"),
        ({"up.weight": ((3, 3), (6,))}, r"up.weight, of shape \(10, 6\), cannot be chunked so"),
        ("up.weight", "takes a dict"),
    ],
)
def test_a_bad_layout_is_refused_by_name_and_changes_nothing(layouts, message):
    model = Tied()
    with pytest.raises(lg.LocogradError, match=message):
        model.shard(layouts)
    assert all(len(sizes) == 1 for parameter in model.parameters() for sizes in parameter.chunks)


def run_example(arguments):
    example = runpy.run_path(str(EXAMPLE))
    return example["train"](example["parse"](arguments.split()))


def test_the_example_learns_alike_in_each_layout(several_locales):
    several_locales(3)
    whole, *others = (
        run_example(f"--layout {layout} --width 20 --depth 2 --batch-size 16 --steps 4")
        for layout in ("whole", "weights", "layers")
    )
    assert whole[-1] < whole[0]
    np.testing.assert_allclose(others, [whole] * 2, rtol=1e-4)


@pytest.mark.large
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", ["weights", "layers"])
def test_a_model_that_exceeds_a_workers_2_gib_trains_on_four(layout):
    assert 3 * 4 * 11 * 4096**2 > 2 << 30
    with lg.local_cluster(4, memory_limit="2GiB") as client:
        workers = set(client.nthreads())
        losses = run_example(f"--layout {layout} --width 4096 --depth 11 --batch-size 16 --steps 4")
        peaks = client.run(peak_resident_bytes)
    print("peaks in MiB:", [peak >> 20 for peak in peaks.values()], "losses:", losses)
    assert losses[-1] < losses[0]
    assert set(peaks) == workers and max(peaks.values()) < 2 << 30
