"""The convolution kernels are exact on whole numbers, whatever the geometry, the layout and the bands."""

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._base.chunks import whole
from locograd._graph import Place
from locograd._kernels.cpu.convolution import direct, launch, memory, program
from locograd._kernels.cpu.convolution.winograd import plans as winograd
from locograd._kernels.cpu.convolution.winograd import tiles
from locograd._kernels.cpu.dispatch import KERNELS
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.sliding import Sliding
from locograd.nn import functional as F

LAYOUTS = [
    lambda x: x,
    lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    lambda x: np.moveaxis(np.moveaxis(x[::-1, :, ::-1], 1, -1).copy(), -1, 1)[::-1, :, ::-1],
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    lambda x: np.broadcast_to(x[:, :1, :1], x.shape),
]
# Groups, and the channels of one on each side.
CHANNELS = {
    "photograph": (1, 3, 24),
    "narrow": (1, 16, 16),
    "ragged": (1, 20, 70),
    "few results": (1, 32, 3),
    "deep": (1, 256, 48),
    "depthwise": (32, 1, 1),
    "ragged depthwise": (19, 1, 1),
    "multiplier": (6, 1, 3),
    "pairs": (9, 2, 2),
    "small groups": (5, 4, 4),
    "large groups": (2, 16, 24),
}


def whole_numbers(shape, dtype="float64", seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests change the limits that plans are made by."""
    forget_plans()
    yield
    forget_plans()


def forget_plans():
    launch._plan_at.cache_clear()
    launch._plan_for.cache_clear()


def check_kernels(sliding, groups, x, weight, grad, monkeypatch):
    """Memory starts as NaN, so that it shows if anything is left unwritten."""
    cases = [
        (Convolve(sliding, groups), grad, x, weight),
        (ConvInputGrad(sliding, groups, x.shape[2:], gradients=(True, False)), x, grad, weight),
        (ConvWeightGrad(sliding, groups, gradients=(False, True)), weight, x, grad),
    ]
    for op, like, *operands in cases:
        place = Place(whole(like.shape), tuple(whole(operand.shape) for operand in operands))
        expected = op.forward(HOST, place, *operands)
        with monkeypatch.context() as patch:
            patch.delattr(type(op), "forward")
            patch.setattr(
                HOST, "empty", lambda shape, dtype: np.full(shape, np.nan if dtype.kind == "f" else 255, dtype)
            )
            np.testing.assert_array_equal(KERNELS[type(op)](op, HOST, place, *operands), expected, strict=True)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.large) for n in range(4, 60))])
@pytest.mark.parametrize("name", CHANNELS)
def test_any_geometry_and_layout(name, seed, monkeypatch):
    random, (groups, inward, outward) = np.random.default_rng([seed, *CHANNELS[name]]), CHANNELS[name]
    axes, dtype = 2 + (seed % 4 == 3), "float64" if seed % 5 == 4 else "float32"
    kernel, stride, dilation, size = (tuple(random.integers(1, n, axes).tolist()) for n in (5, 4, 3, 40 // axes))
    padding = tuple(random.integers(-1, 4, axes).tolist()) if seed % 3 else (0,) * axes  # chunks have negative ones
    sliding = Sliding(kernel, stride, padding, dilation)
    seen = [max(1, (n + 2 * padding[i] - sliding.extent(i)) // stride[i] + 1) for i, n in enumerate(size)]
    if seed % 2:
        monkeypatch.setattr(direct, "_BAND_BYTES", 4096)
        monkeypatch.setattr(direct, "_LARGEST_BAND_BYTES", 4096)
        monkeypatch.setattr(memory, "MOST_ADDITIONS", 2)
    monkeypatch.setattr(direct, "_COPY_COST", np.inf if seed % 3 == 1 else -np.inf)  # skip the padding, or copy it
    shapes = (3, groups * inward, *size), (groups * outward, inward, *kernel), (3, groups * outward, *seen)
    arrays = (LAYOUTS[random.integers(len(LAYOUTS))](whole_numbers(shape, dtype, i)) for i, shape in enumerate(shapes))
    check_kernels(sliding, groups, *arrays, monkeypatch)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("groups", "inward", "outward"), [(1, 3, 16), (1, 16, 16), (1, 24, 48), (32, 1, 1)])
def test_layers_of_a_network(groups, inward, outward, stride, skips, monkeypatch):
    monkeypatch.setattr(winograd, "_FEWEST_TILES", np.inf)
    monkeypatch.setattr(direct, "_COPY_COST", np.inf if skips else -np.inf)
    x = LAYOUTS[inward != 3](whole_numbers((3, groups * inward, 16, 16), "float32"))
    grad = LAYOUTS[1](whole_numbers((3, groups * outward, 16 // stride, 16 // stride), "float32", 1))
    weight = whole_numbers((groups * outward, inward, 5, 5), "float32", 2)
    check_kernels(Sliding((5, 5), (stride, stride), (2, 2), (1, 1)), groups, x, weight, grad, monkeypatch)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("flawed", ["images", "weight", "grad"])
def test_zeros_of_the_padding_and_of_gradients_meet_what_is_not_finite(flawed, groups, tune):
    results = []
    for compiled in (False, True):
        tune(compiled=compiled)
        shapes = {"images": (2, 16, 16, 16), "weight": (16, 16 // groups, 3, 3), "grad": (2, 16, 16, 16)}
        arrays = {name: whole_numbers(shape, "float32") for name, shape in shapes.items()}
        arrays[flawed][1, 0, 0, 0] = np.inf
        leaves = [lg.tensor(arrays[name], requires_grad=True) for name in ("images", "weight")]
        result = F.conv2d(*leaves, padding=1, groups=groups)
        result.backward(arrays["grad"])
        results.append(lg.compute(result, *(leaf.grad for leaf in leaves)))
    for plain, compiled in zip(*results, strict=True):
        np.testing.assert_array_equal(compiled, plain)


def convolved(x, weight, padding, grad):
    """A convolution and its gradients, tap by tap."""
    padded = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)])
    result, in_padded, in_weight = np.zeros_like(grad), np.zeros_like(padded), np.zeros_like(weight)
    others = (0, *range(2, x.ndim))
    for tap in np.ndindex(weight.shape[2:]):
        under = (..., *(slice(i, i + n) for i, n in zip(tap, grad.shape[2:], strict=True)))
        result += np.einsum("bc...,oc->bo...", padded[under], weight[..., *tap])
        in_padded[under] += np.einsum("bo...,oc->bc...", grad, weight[..., *tap])
        in_weight[..., *tap] = np.tensordot(grad, padded[under], (others, others))
    return result, in_padded[..., *(slice(i, i + n) for i, n in zip(padding, x.shape[2:], strict=True))], in_weight


@pytest.fixture
def check_winograd(monkeypatch, tune):
    """Compares with `convolved`, and gives whether each of Winograd's results was kept."""
    answers, programs, run = [], [], program.Program.run
    for name in ("plan_convolution", "plan_weight_grad"):
        plan = getattr(winograd, name)
        monkeypatch.setattr(winograd, name, lambda given, plan=plan: programs.append(plan(given)) or programs[-1])

    def listed(self, *given):
        flags = run(self, *given)
        if self in programs and flags != program.HAS_ZERO:
            answers.append(not flags)
        return flags

    monkeypatch.setattr(program.Program, "run", listed)
    monkeypatch.setattr(winograd, "_FEWEST_TILES", 1)
    tune(compiled=True)

    def check(x, weight, padding, chunks=-1):
        leaves = lg.tensor(x, chunks=chunks, requires_grad=True), lg.tensor(weight, requires_grad=True)
        result = (F.conv2d if x.ndim == 4 else F.conv3d)(*leaves, padding=padding)
        result.backward(grad := 2 * whole_numbers(result.shape, x.dtype, 2) + 1)  # a zero would stop a NaN
        with np.errstate(invalid="ignore"):
            expected = convolved(x, weight, padding, grad)
        for actual, wanted in zip(lg.compute(result, *(leaf.grad for leaf in leaves)), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
        return answers

    return check


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.large)])
@pytest.mark.parametrize("seed", range(6))
def test_winograd_is_exact_on_whole_numbers(seed, dtype, check_winograd):
    random = np.random.default_rng(seed)
    inward, outward = 16 * random.integers(1, 4, 2)
    x = whole_numbers((3, inward, *random.integers(12, 20, 2)), dtype)
    padding, chunks = tuple(random.integers(0, 4, 2).tolist()), ((2, 0, 1), -1, 7, 9) if seed % 3 == 0 else -1
    answers = check_winograd(x, whole_numbers((outward, inward, 3, 3), dtype, 1), padding, chunks)
    assert len(answers) >= 3 and all(answers)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.large) for n in range(4, 40))])
def test_winograd_follows_its_tiles_through_the_depth(seed, check_winograd, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(memory, "MOST_ADDITIONS", 2)
        monkeypatch.setattr(tiles, "_DEEPEST_BAND", 3)
    random, deep = np.random.default_rng(seed), [3, 3, 1, 2, 5][seed % 5]
    inward, outward = 16 * random.integers(1, 3, 2)
    x = whole_numbers((2, inward, random.integers(5, 9), *random.integers(12, 15, 2)), "float32")
    padding, chunks = (seed % 4, *random.integers(0, 3, 2).tolist()), (-1, -1, 2, -1, -1) if seed % 2 else -1
    answers = check_winograd(x, whole_numbers((outward, inward, deep, 3, 3), x.dtype, 1), padding, chunks)
    assert len(answers) >= 3 and all(answers)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.large) for n in range(8, 100))])
def test_winograd_splits_large_and_strided_windows_into_pieces(seed, monkeypatch):
    monkeypatch.setattr(winograd, "_FEWEST_TILES", 1)
    monkeypatch.setattr(winograd, "_MOST_PRODUCTS", np.inf)
    monkeypatch.setattr(tiles, "_BAND_BYTES", [1, 1 << 17][seed % 2])
    monkeypatch.setattr(launch, "direct", None)
    random, deep = np.random.default_rng(seed), seed % 4 == 3
    stride, padding, size = (random.integers(*limits, 2).tolist() for limits in [(1, 4), (-1, 4), (11, 20)])
    kernel, (inward, outward) = [int(random.integers(2 * n, 8)) for n in stride], random.choice([16, 24, 35], 2)
    sliding = Sliding(
        *((first,) * deep + (*rest,) for first, rest in [(2, kernel), (1, stride), (1, padding), (1, [1, 1])])
    )
    x = whole_numbers((3, inward, *[3] * deep, *size), "float64" if seed > 8 and seed % 3 else "float32")
    grad = whole_numbers((3, outward, *sliding.output_size("conv", x.shape)), x.dtype, 1)
    check_kernels(sliding, 1, x, whole_numbers((outward, inward, *sliding.kernel), x.dtype, 2), grad, monkeypatch)


@pytest.mark.parametrize("stride", [1, 2])
def test_pieces_let_in_nothing_from_outside_the_window(stride, tune):
    tune(compiled=True)
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, "float32") for shape in [(4, 16, 32, 32), (16, 16, 5, 5)])
    before = F.conv2d(x, weight, None, stride, 2).compute()
    for row in (17, 16, 15, 14):
        x[:, :, row] = -1e9
        kept = np.s_[:, :, : -(-(row - 2) // stride)]
        np.testing.assert_array_equal(F.conv2d(x, weight, None, stride, 2).compute()[kept], before[kept])


@pytest.mark.parametrize("flaw", [np.inf, np.nan])
def test_what_is_not_finite_is_convolved_the_plain_way(flaw, check_winograd):
    x = whole_numbers((2, 16, 8, 8), "float32")
    x[1, 3, 4, 5] = flaw
    assert sorted(check_winograd(x, abs(whole_numbers((16, 16, 3, 3), x.dtype)) + 1, (1, 1))) == [False, False, True]


@pytest.mark.parametrize("side", [3, 5])
def test_winograd_rounds_little_more_than_the_plain_way(side, tune, monkeypatch):
    random, errors = np.random.default_rng(0), []
    x, weight = random.normal(3, 1, (4, 64, 16, 16)), random.normal(size=(32, 64, side, side))
    x, weight = x.astype("float32"), weight.astype("float32")
    exact = convolved(x.astype(float), weight.astype(float), (side // 2,) * 2, np.zeros((4, 32, 16, 16)))[0]
    tune(compiled=True)
    for fewest in (1, 1 << 60):
        monkeypatch.setattr(winograd, "_FEWEST_TILES", fewest)
        forget_plans()
        errors.append(np.std(F.conv2d(x, weight, padding="same").compute() - exact))
    assert errors[0] != errors[1] and errors[0] < 2 * errors[1]


def test_a_masked_tap_hides_its_pixel_altogether(tune):
    tune(compiled=True)
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, "float32") for shape in [(4, 16, 16, 16), (16, 16, 3, 3)])
    weight[:, :, 2] = 0
    before = F.conv2d(x, weight, padding=1).compute()
    x[:, :, 8:] = -1e9
    np.testing.assert_array_equal(F.conv2d(x, weight, padding=1).compute()[:, :, :8], before[:, :, :8])
    x[:, :, 7:] = -1e9
    np.testing.assert_array_equal(F.conv2d(x, weight, padding=1).compute()[:, :, :7], before[:, :, :7])
