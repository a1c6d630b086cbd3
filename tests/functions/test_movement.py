"""What a function moves between locales, gathers into one chunk, or brings to the client."""

import numpy as np
import pytest

import locograd as lg
from locograd._ops.movement import shape
from locograd._tensor import evaluation
from locograd.nn import functional
from tests.support import assert_same

ROWS, COLUMNS = 600, 50
ROW_BYTES = 8 * COLUMNS
VALUES = np.random.default_rng(0).standard_normal((ROWS, COLUMNS))


def spread(chunks=(100, -1)):
    """A leaf whose chunks each have one home among three locales. One chunk is 100 rows."""
    leaf = lg.tensor(VALUES, chunks=chunks, requires_grad=True)
    return leaf, leaf * 1  # the client can give its data to any locale, but a result must be made somewhere


LOCAL = {
    "roll": lambda x: lg.roll(x, 1, 0),
    "roll back": lambda x: lg.roll(x, -2, 0),
    "roll nearly round": lambda x: lg.roll(x, ROWS - 1, 0),
    "stencil": lambda x: lg.roll(x, 1, 0) + lg.roll(x, -1, 0) - 2 * x,
    "diff": lambda x: lg.diff(x, axis=0),
    "diff with a first row": lambda x: lg.diff(x, axis=0, prepend=0),
    "flip": lambda x: lg.flip(x, 0),
    "windows": lambda x: lg.sliding_window_view(x, 2, 0).sum(-1),
    **{
        f"pad {mode}": lambda x, mode=mode: lg.pad(x, ((2, 1), (1, 1)), mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp")
    },
}


@pytest.mark.parametrize("chunks", [pytest.param((100, -1), marks=pytest.mark.large), ((150, 0, 250, 200), -1)])
@pytest.mark.parametrize("name", LOCAL)
def test_only_the_halo_moves(name, chunks, pretend):
    pretend(3)
    leaf, x = spread(chunks)
    result = LOCAL[name](x)
    forward = lg.explain(result)
    (result**2).sum().backward()
    backward = lg.explain(leaf.grad)
    assert forward.gathers == backward.gathers == ()
    assert forward.bytes_moved <= 10 * ROW_BYTES
    assert backward.bytes_moved <= 20 * ROW_BYTES


WINDOWED = {
    "conv2d": lambda x: functional.conv2d(x, np.ones((1, 1, 3, 3)), padding=1),
    "strided conv2d": lambda x: functional.conv2d(x, np.ones((1, 1, 3, 3)), stride=2),
    "max_pool2d": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x: functional.avg_pool2d(x, 3, 1, 1),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_convolution_and_pooling_move_only_the_halo(name, pretend):
    pretend(3)
    leaf, x = spread()
    result = WINDOWED[name](x[None, None])
    (result**2).sum().backward()
    for explanation, rows in [(lg.explain(result), 10), (lg.explain(leaf.grad), 20)]:
        assert explanation.gathers == () and explanation.bytes_moved <= rows * ROW_BYTES
    assert len(result.chunks[2]) > 1


def test_a_roll_moves_one_row_for_each_pair_of_neighbouring_locales(pretend):
    pretend(3)
    assert lg.explain(lg.roll(spread()[1], 1, 0)).bytes_moved == 3 * ROW_BYTES


def test_a_running_sum_moves_only_the_totals_of_its_chunks(pretend):
    pretend(3)
    plan = lg.explain(spread()[1].cumsum(0))
    assert (plan.bytes_moved, plan.gathers) == (3 * 2 * 6 * ROW_BYTES, ())  # each of 3 locales to 2 others


@pytest.mark.parametrize("function", [lambda x: x.cumsum(0), lambda x: lg.topk(x, 3, 0)[0], lambda x: lg.roll(x, 1, 0)])
def test_data_larger_than_memory_is_not_held(function, pretend):
    pretend(2, budget=64 << 20)
    w = lg.ones(1000, requires_grad=True)
    data = lg.exp(lg.ones((100_000, 1000), chunks=(500, -1)) * w)
    loss = (function(data) ** 2).sum()
    loss.backward()
    assert lg.explain(w.grad).peak_memory < data.nbytes / 8


def test_a_roll_keeps_its_chunks_and_is_one_op():
    x = lg.ones((9, 4), chunks=((4, 0, 5), (4,)), requires_grad=True)
    for axis in (0, 1):
        rolled = lg.roll(x, 3, axis)
        assert (rolled.chunks, rolled.op, rolled.tree_height) == (x.chunks, "roll", 2)
    assert lg.roll(x, 5).chunks == x.chunks


def test_sorting_along_a_chunked_axis_says_that_it_gathers():
    _, x = spread()
    assert lg.explain(lg.sort(x, 0)).gathers == ("sort",)
    assert lg.explain(lg.argsort(x, 0)).gathers == ("argsort",)
    assert lg.explain(lg.sort(x, 1)).gathers == ()


def test_these_gather_nothing_however_the_input_is_chunked(pretend):
    pretend(3)
    _, x = spread((100, 20))
    results = [x.argmax(), *lg.topk(x, 3, 0), x.cumprod(0), x.trace(), x[[1, 500], [0, 49]], lg.tile(x, (2, 2))]
    assert lg.explain(*results).gathers == ()


def test_a_running_sum_over_thin_chunks_holds_no_more_than_its_own_share(pretend):
    pretend(3)
    x = lg.tensor(VALUES[:12], chunks=(1, -1))
    assert_same(x.cumsum(0), VALUES[:12].cumsum(0))
    assert all(stage.chunks > 1 for stage in lg.explain(x.cumsum(0)).stages if "cumsum" in stage.ops)


def test_sliding_windows_are_never_held():
    x = lg.arange(1e6, chunks=100_000, requires_grad=True)
    windows = lg.sliding_window_view(x, 1000)
    assert windows.nbytes > 7e9
    assert lg.explain(windows.mean(-1)).peak_memory < 3e7
    (windows.mean(-1) ** 2).sum().backward()
    assert lg.explain(x.grad).peak_memory < 1e8


def test_assigning_one_value_to_a_huge_slice_holds_only_chunks():
    x = lg.ones((10**5, 1000), chunks=(1000, -1))
    x[1:] = 0
    assert lg.explain(x.sum()).peak_memory < 1e8


def test_computed_windows_are_an_array_of_their_own():
    x = lg.arange(100.0).persist()
    windows = lg.sliding_window_view(x, 3).compute()
    windows[0, 1] = -1
    assert windows[1, 0] == x[1].item() == 1


def test_a_mask_sends_the_client_only_counts_and_leaves_rows_where_they_are(pretend, monkeypatch):
    pretend(3)
    fetched, start = [], evaluation.start
    monkeypatch.setattr(evaluation, "start", lambda fetch, *a, **k: fetched.extend(fetch) or start(fetch, *a, **k))
    _, x = spread()
    kept = x[x[:, 0] > 0]
    assert [node.shape for node in fetched] == [(6,)]
    assert kept.chunks[0] == tuple((VALUES[:, 0] > 0).reshape(6, -1).sum(1))
    assert lg.explain(kept).bytes_moved == 0
    x[x > 0] = 0
    assert len(fetched) == 1


def test_flattening_splits_rows_finer_rather_than_make_a_huge_chunk(monkeypatch):
    monkeypatch.setattr(shape, "_SMALL_CHUNK", 100)
    flat = lg.tensor(VALUES, chunks=(-1, 5)).ravel()
    assert max(flat.chunks[0]) <= ROWS * 5
    assert_same(flat, VALUES.ravel())
