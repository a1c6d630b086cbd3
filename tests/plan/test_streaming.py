"""All-to-all work on arrays beyond the budget: the same values and gradients, and plans that hold little of them."""

import dask.array as da
import numpy as np
import pytest

import locograd as lg
from locograd._ops.movement import rechunking, shape
from locograd._plan.cost import peak_bytes
from locograd._plan.rewrite import streaming
from locograd._runtime import dispatch
from tests.support import assert_same


def plan_of(*tensors):
    return dispatch.prepare([tensor._node for tensor in tensors])[0].plan


def count_of(name, *tensors):
    programs = plan_of(*tensors).programs
    return len({call.call.__self__ for p in programs for call in (*p.prologue, *p.body) if call.name == name})


def is_shuffled(*tensors):
    return count_of("send_fragments", *tensors) > 0


def thin_along(random, lengths, axis):
    """Uneven, with empty chunks too, and long on the other axes."""
    chunks = [(0, 1, length - 1) if random.integers(2) else -1 for length in lengths]
    chunks[axis] = int(random.integers(1, 3))
    return tuple(chunks)


@pytest.mark.parametrize("seed", range(6))
def test_a_rechunk_and_its_gradient(pretend, seed):
    random = np.random.default_rng(seed)
    pretend(1 + seed % 3, threads=1 + seed % 2, budget=2000)
    values, weights = random.normal(size=(2, 13, 11, 7))
    first, second = random.permutation(3)[:2]
    x = lg.tensor(values, chunks=thin_along(random, values.shape, first), requires_grad=True)
    y = x.rechunk(thin_along(random, values.shape, second))
    (lg.sin(y) * weights).sum().backward()
    assert is_shuffled(y)
    assert_same(y, values)
    assert_same(x.grad, np.cos(values) * weights)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32", "int64"])
def test_fragments_keep_their_dtype(pretend, dtype):
    pretend(2, budget=500)
    x = lg.tensor(np.arange(900).reshape(30, 30) % 7, chunks=(4, -1)).astype(dtype)
    y = x.rechunk((-1, 4))
    assert is_shuffled(y)
    assert_same(y, x.compute())


def test_operands_in_other_chunks_are_shuffled_too(pretend):
    pretend(2, budget=4000)
    values = np.random.default_rng(0).normal(size=(24, 24))
    x = lg.tensor(values, chunks=(3, -1))
    assert is_shuffled(x + x.T)
    assert_same(x + x.T, values + values.T)


def test_a_shuffle_is_read_again_in_a_later_phase(pretend):
    pretend(2, budget=4000)
    values = np.random.default_rng(0).normal(size=(30, 30))
    y = lg.tensor(values, chunks=(3, -1)).rechunk((-1, 3))
    assert count_of("send_fragments", y - y.mean()) == 1
    assert_same(y - y.mean(), values - values.mean())


def test_very_many_fragments_take_two_steps(pretend, monkeypatch):
    monkeypatch.setattr(rechunking, "_TINY_FRAGMENT", 16)
    pretend(2, budget=12_000)
    values = np.arange(90 * 90.0).reshape(90, 90)
    y = lg.tensor(values, chunks=(1, -1)).rechunk((-1, 1))
    assert count_of("send_fragments", y) == 2
    assert_same(y, values)


def test_what_fits_or_moves_little_is_not_shuffled(pretend):
    pretend(2, budget=1 << 24)
    assert not is_shuffled(lg.ones((500, 500), chunks=(10, -1)).rechunk((-1, 10)))
    x = lg.random.uniform(size=(100_000, 100), chunks=(1000, -1))
    near = [x.rechunk((1300, -1)), x.rechunk((300, 50)), x.reshape(-1), x[1:] - x[:-1], x.T @ x, x @ lg.ones((100, 90))]
    assert not is_shuffled(*(y.sum() for y in near))
    long = lg.random.uniform(size=(600, 100_000), chunks=300)
    assert not is_shuffled(long @ lg.exp(long).T)


def test_thin_rows_are_not_multiplied_chunk_by_chunk(pretend):
    pretend(2, budget=32 << 20)
    x, y = lg.random.uniform(size=(512, 32768), chunks=(8, -1)), lg.random.uniform(size=(32768, 512), chunks=(500, -1))
    assert max(stage.chunks for stage in lg.explain(x @ y).stages) < 200


RESHAPES = [
    ((30, 28), (-1, 3), (840,)),
    ((29, 31), (3, -1), (31, 29)),
    ((2, 420), (-1, 40), (840,)),
    ((840,), 70, (2, 3, 140)),
    ((6, 10, 14), (4, 3, 5), (7, 4, 30)),
    ((3, 20, 14), (1, -1, 2), (3, 7, 40)),
]


@pytest.mark.parametrize("budget", [2000, 1 << 30])
@pytest.mark.parametrize(("old", "chunks", "new"), RESHAPES)
def test_a_reshape_keeps_chunks_small(pretend, monkeypatch, old, chunks, new, budget):
    monkeypatch.setattr(shape, "_SMALL_CHUNK", 8)
    pretend(2, budget=budget)
    random = np.random.default_rng(0)
    values, weights = random.normal(size=old), random.normal(size=new)
    x = lg.tensor(values, chunks=chunks, requires_grad=True)
    y = x.reshape(new)
    (y * weights).sum().backward()
    assert np.prod([max(sizes) for sizes in y.chunks]) <= 2 * np.prod([max(sizes) for sizes in x.chunks])
    assert_same(y, values.reshape(new))
    assert_same(x.grad, weights.reshape(old))


PRODUCTS = [
    ("ik,kj->ij", (23, 21), (21, 19), (4, -1), (5, -1)),
    ("ik,jk->ij", (23, 21), (19, 21), (6, 7), (-1, 4)),
    ("ik,kj->ij", (5, 120), (120, 4), (1, -1), (20, -1)),
    ("ik,jk->ij", (24, 2), (200, 2), (5, -1), (40, -1)),
    ("bik,bkj->bij", (2, 17, 18), (2, 18, 19), (-1, 6, -1), (1, 6, -1)),
    ("ikl,lkj->ji", (20, 4, 5), (5, 4, 21), (6, -1, -1), (2, -1, -1)),
]


@pytest.mark.parametrize(("labels", "left", "right", "left_chunks", "right_chunks"), PRODUCTS)
def test_a_large_product_and_its_gradients(pretend, labels, left, right, left_chunks, right_chunks):
    pretend(2, budget=4400)
    random = np.random.default_rng(0)
    a, b = random.normal(size=left), random.normal(size=right)
    x, y = lg.tensor(a, chunks=left_chunks, requires_grad=True), lg.tensor(b, chunks=right_chunks, requires_grad=True)
    product, expected = lg.einsum(labels, x, y), np.einsum(labels, a, b)
    (product**2 / 2).sum().backward()
    first, second, result = labels.replace("->", ",").split(",")
    assert is_shuffled(product, x.grad, y.grad)
    assert_same(product, expected)
    assert_same(x.grad, np.einsum(f"{result},{second}->{first}", expected, b))
    assert_same(y.grad, np.einsum(f"{result},{first}->{second}", expected, a))


def test_a_products_blocks_are_whole_chunks_and_shared_out_by_size(pretend):
    pretend(2, budget=8 * 128 * 8)  # for blocks of two chunks
    a, b = np.random.default_rng(0).normal(size=(2, 74, 74))
    product = lg.tensor(a, chunks=8) @ lg.tensor(b, chunks=8)
    plan = plan_of(product)
    blocks = [piece for task in plan.tasks if task.name == "blocked_product" for piece in task.gives]
    blocks = [plan.pieces[piece] for piece in blocks]
    assert {block.shape for block in blocks} == {(rows, columns) for rows in (16, 10) for columns in (8, 2)}
    assert abs(sum(block.nbytes * (1 if block.locale else -1) for block in blocks)) <= 16 * 8 * 8
    assert_same(product, a @ b)


@pytest.mark.parametrize("source", ["zarr", "dask"])
def test_a_long_product_of_stored_arrays_reads_its_panels_where_it_multiplies_them(pretend, source, tmp_path):
    pretend(2, budget=4400)
    a, b = (np.random.default_rng(0).normal(size=(70, columns)) for columns in (7, 5))
    if source == "zarr":
        for name, array in {"a": a, "b": b}.items():
            lg.tensor(array, chunks=(4, 3)).to_zarr(tmp_path, name)
        x, y = (lg.from_zarr(tmp_path, name) for name in "ab")
    else:
        x, y = (lg.from_dask(da.from_array(array, ((4, 2, *[4] * 16), (2, 0, len(array.T) - 2)))) for array in (a, b))
    product = x.requires_grad_().T @ y
    (product**2 / 2).sum().backward()
    assert count_of("read_joined", product) == 2 and count_of("read", product) == 0
    assert peak_bytes(plan_of(product)) <= 4400
    assert_same(product, a.T @ b)
    assert_same(x.grad, b @ b.T @ a)
    assert_same(x.T @ x, a.T @ a)


LARGE = {
    "rechunk": ([((4096, 4096), (64, -1))], lambda x: x.rechunk((-1, 64))),
    "transposing reshape": ([((4096, 4096), (64, -1))], lambda x: x.T.reshape(-1)),
    "coprime reshape": ([((4099, 4093), (64, -1))], lambda x: x.reshape(4093, 4099)),
    "square product": ([((4096, 4096), (64, -1))] * 2, lambda x, y: x @ y),
    "long product in squares": ([((768, 32768), 384), ((32768, 768), 384)], lambda x, y: x @ y),
    "long product": ([((512, 32768), (8, -1)), ((32768, 512), (512, -1))], lambda x, y: x @ y),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_plan_for_an_op_and_its_gradient_stays_within_the_budget(pretend, name):
    pretend(2, budget=(budget := 32 << 20))
    inputs, function = LARGE[name]
    xs = [lg.random.uniform(size=size, chunks=chunks).requires_grad_() for size, chunks in inputs]
    lg.sin(function(*xs)).sum().backward()
    assert peak_bytes(plan_of(*((x.grad * x).sum() for x in xs))) <= budget


def test_an_exported_rechunk_joins_few_chunks_in_each_task(monkeypatch):
    monkeypatch.setattr(streaming, "_LARGEST_EXPORTED_WHOLE", 0)
    values = np.arange(64 * 64.0).reshape(64, 64)
    exported = lg.tensor(values, chunks=(1, -1)).rechunk((-1, 1)).to_dask()
    assert max(len(task.dependencies) for task in dict(exported.dask).values()) <= 8
    assert_same(exported.compute(scheduler="sync"), values)


def test_a_reshape_gathers_only_the_axes_that_it_merges_where_that_fits(pretend, monkeypatch):
    monkeypatch.setattr(shape, "_SMALL_CHUNK", 8)
    values = np.arange(40 * 36.0).reshape(40, 2, 18)
    pretend(2, budget=values.nbytes)
    y = lg.tensor(values, chunks=(1, 1, 3)).reshape(40, 36)
    assert isinstance(y._node.op, shape.ReshapeToSlabs) and not is_shuffled(y)
    assert max(len(task.dependencies) for task in dict(y.to_dask().dask).values()) <= 8
    assert_same(y, values.reshape(40, 36))
