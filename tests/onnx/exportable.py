"""What must export: every layer, and users' own functions. In the inputs' shapes, `B` is the batch size."""

import numpy as np

import locograd as lg
from locograd import nn
from tests.support import small_cnn

B = -1
VECTORS, SIGNALS, IMAGES, VOLUMES, TOKENS = (B, 6), (B, 4, 9), (B, 4, 7, 8), (B, 4, 5, 4, 6), (B, 5, 8)
SPATIAL = {1: SIGNALS, 2: IMAGES, 3: VOLUMES}


class Calling(nn.Module):
    def __init__(self, function, **layers):
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.layers.items()))


def labels(*shape):
    return lambda random, batch: random.integers(0, 6, (batch, *shape))


def chances(random, batch):
    return random.uniform(0.1, 0.9, (batch, 6)).astype("float32")


def lengths(low, high):
    return lambda random, batch: random.integers(low, high, batch)


def signs(*shape):
    return lambda random, batch: random.choice([-1, 1], (batch, *shape)).astype("float32")


def padding(random, batch):
    return np.arange(5) >= random.integers(1, 6, (batch, 1))


def inputs_for(kinds, batch):
    random = np.random.default_rng(batch)
    return tuple(
        kind(random, batch)
        if callable(kind)
        else 2 * random.normal(size=[batch if length == B else length for length in kind]).astype("float32")
        for kind in kinds
    )


def perturbed(module):
    """New layers are full of ones and zeros, which would hide a mix-up."""
    random, state = np.random.default_rng(0), module.state_dict()
    values = zip(state, lg.compute(*state.values()), strict=True)
    module.load_state_dict({name: x + random.uniform(0, 0.2, x.shape).astype(x.dtype) for name, x in values})
    return module


def results_of(module, inputs):
    def flat(value):
        return [x for item in value for x in flat(item)] if isinstance(value, tuple | list) else [value]

    return lg.compute(*(x for x in flat(module.eval()(*map(lg.tensor, inputs))) if x is not None))


_PLAIN = (
    "Dropout ELU GELU GLU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 SiLU "
    "Sigmoid Softplus Tanh CELU SELU Hardshrink Softshrink Softsign Tanhshrink"
)
CONTAINERS = {"Module", "ModuleDict", "ModuleList", "ParameterList"}

# By the class's name, and perhaps a variant's: its arguments, its options and its inputs.
LAYERS = {
    **{name: ((), {}, [VECTORS]) for name in _PLAIN.split()},
    **{name: ((), {}, [VECTORS] * 2) for name in ("HuberLoss", "L1Loss", "MSELoss", "SmoothL1Loss")},
    **{
        f"{name}{axes}d": (arguments, options, [shape])
        for axes, shape in SPATIAL.items()
        for name, arguments, options in [
            ("AdaptiveMaxPool", (3,), {}),
            ("ConstantPad", (1, 2.5), {}),
            ("InstanceNorm", (4,), {"affine": True}),
            ("LPPool", (2, 2), {}),
            *((f"{kind}Pad", (1,), {}) for kind in ("Circular", "Reflection", "Replication", "Zero")),
        ]
    },
    **{name: ((6, 3), {}, [VECTORS]) for name in ("GRUCell", "LSTMCell", "RNNCell")},
    **{name: ((), {}, [VECTORS] * 2) for name in ("CosineSimilarity", "PairwiseDistance")},
    **{name: ((), {}, [VECTORS, signs(6)]) for name in ("HingeEmbeddingLoss", "SoftMarginLoss")},
    "AdaptiveAvgPool3d": (((2, 2, None),), {}, [VOLUMES]),
    "AvgPool3d": ((2,), {}, [VOLUMES]),
    "BatchNorm3d": ((4,), {}, [VOLUMES]),
    "Bilinear": ((6, 6, 3), {}, [VECTORS] * 2),
    "CTCLoss": ((6,), {}, [TOKENS, labels(2), lengths(3, 6), lengths(0, 3)]),
    "Conv3d": ((4, 6, (3, 2, 3), (2, 1, 1), 1), {"groups": 2}, [VOLUMES]),
    "ConvTranspose3d": ((4, 2, 3, 2, 1, 1), {}, [VOLUMES]),
    "CosineEmbeddingLoss": ((), {}, [VECTORS, VECTORS, signs()]),
    "Dropout1d": ((), {}, [SIGNALS]),
    "Dropout3d": ((), {}, [VOLUMES]),
    "EmbeddingBag": ((6, 3), {"padding_idx": 1}, [labels(5)]),
    "GaussianNLLLoss": ((), {}, [VECTORS, VECTORS, chances]),
    "LinearCrossEntropyLoss": ((6, 6), {}, [VECTORS, labels()]),
    "LocalResponseNorm": ((2, 0.5), {}, [IMAGES]),
    "MarginRankingLoss": ((), {}, [VECTORS, VECTORS, signs(6)]),
    "MaxPool3d": ((3, 2, 1), {"ceil_mode": True}, [VOLUMES]),
    "MultiLabelMarginLoss": ((), {}, [VECTORS, lambda random, batch: labels(6)(random, batch) - 1]),
    "MultiLabelSoftMarginLoss": ((), {}, [VECTORS, chances]),
    "MultiMarginLoss": ((), {}, [VECTORS, labels()]),
    "PixelShuffle": ((2,), {}, [IMAGES]),
    "PixelUnshuffle": ((2,), {}, [(B, 2, 4, 6)]),
    "PoissonNLLLoss": ((), {"full": True}, [VECTORS, labels(6)]),
    "Softmax2d": ((), {}, [IMAGES]),
    "Softmin": ((1,), {}, [VECTORS]),
    "Threshold": ((0.5, -1), {}, [VECTORS]),
    "Transformer": ((8, 2, 1, 1, 4), {"batch_first": True}, [TOKENS] * 2),
    "TransformerDecoder": ((nn.TransformerDecoderLayer(8, 2, 4, batch_first=True), 1), {}, [TOKENS] * 2),
    "TransformerDecoderLayer": ((8, 2, 4), {"batch_first": True, "norm_first": True}, [TOKENS] * 2),
    "TransformerEncoder": ((nn.TransformerEncoderLayer(8, 2, 4, batch_first=True), 1), {}, [TOKENS]),
    "TransformerEncoderLayer": ((8, 2, 4), {"batch_first": True}, [TOKENS]),
    "TripletMarginLoss": ((), {"swap": True}, [VECTORS] * 3),
    "AdaptiveAvgPool1d": ((4,), {}, [SIGNALS]),
    "AdaptiveAvgPool2d": (((3, 4),), {}, [IMAGES]),
    "AdaptiveAvgPool2d global": ((1,), {}, [IMAGES]),
    "AvgPool1d": ((2,), {}, [SIGNALS]),
    "AvgPool2d": ((3, 2, 1), {"ceil_mode": True, "count_include_pad": False}, [IMAGES]),
    "BCELoss": ((), {}, [chances, chances]),
    "BCEWithLogitsLoss": ((), {}, [VECTORS, chances]),
    "BatchNorm1d": ((4,), {}, [SIGNALS]),
    "BatchNorm1d of the batch": ((4,), {"track_running_stats": False}, [SIGNALS]),
    "BatchNorm2d": ((4,), {}, [IMAGES]),
    "ByteEmbedding": ((4,), {}, [labels(5)]),
    "Conv1d": ((4, 6, 3, 2, 1), {"padding_mode": "circular"}, [SIGNALS]),
    "Conv2d": ((4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2), {}, [IMAGES]),
    "Conv2d same": ((4, 6, 2), {"padding": "same"}, [IMAGES]),
    "Conv2d reflect": ((4, 6, 3), {"padding": 2, "padding_mode": "reflect"}, [IMAGES]),
    "ConvTranspose1d": ((4, 2, 3, 3, 0, 2), {}, [SIGNALS]),
    "ConvTranspose2d": ((4, 6, 3, 2, 1, (1, 0), 2), {"dilation": (1, 2)}, [IMAGES]),
    "CrossEntropyLoss": ((), {"ignore_index": 5, "label_smoothing": 0.1}, [(B, 6, 4), labels(4)]),
    "Dropout2d": ((), {}, [IMAGES]),
    "Embedding": ((6, 3), {"padding_idx": 1}, [labels(5)]),
    "EmpyrealmCore": ((6, 8), {"d_state": 8}, [labels(5)]),
    "Flatten": ((), {}, [IMAGES]),
    "GELU tanh": (("tanh",), {}, [VECTORS]),
    "Unfold": ((2,), {"padding": (1, 0)}, [IMAGES]),
    "Fold": (((2, 4), 2), {"padding": (1, 0)}, [SIGNALS]),
    "GRU": ((8, 3, 2), {"batch_first": True, "bidirectional": True}, [TOKENS]),
    "GroupNorm": ((2, 4), {}, [IMAGES]),
    "KLDivLoss": ((), {"reduction": "batchmean"}, [VECTORS, chances]),
    "LSTM": ((8, 3), {"batch_first": True}, [TOKENS]),
    "LayerNorm": ((8,), {}, [TOKENS]),
    "Linear": ((8, 3), {"activation": "gelu"}, [TOKENS]),
    "LogSoftmax": ((1,), {}, [IMAGES]),
    "Mamba3": ((8, 8), {"head_dim": 4}, [(B, 150, 8)]),
    "MaxPool1d": ((2, 1), {"dilation": 3}, [SIGNALS]),
    "MaxPool2d": ((3, 2, 1), {"ceil_mode": True}, [IMAGES]),
    "MaxPool2d dilated": ((2, 4, 1, 3), {"ceil_mode": True}, [IMAGES]),
    "MaxUnpool1d": ((2,), {}, [SIGNALS, labels(*SIGNALS[1:])]),
    "MaxUnpool2d": ((2,), {}, [IMAGES, labels(*IMAGES[1:])]),
    "MaxUnpool3d": ((2,), {}, [VOLUMES, labels(*VOLUMES[1:])]),
    "MultiheadAttention": ((8, 2), {"batch_first": True}, [TOKENS, TOKENS, TOKENS, padding]),
    "NLLLoss": ((), {}, [VECTORS, labels()]),
    "RMSNorm": ((8,), {}, [TOKENS]),
    "RNN": ((8, 3), {"batch_first": True}, [TOKENS]),
    "RNN relu": ((8, 3), {"batch_first": True, "nonlinearity": "relu"}, [TOKENS]),
    "Sequential": ((), {}, [VECTORS]),
    "Softmax": ((-1,), {}, [TOKENS]),
    "TransformerBlock": ((8, 2), {}, [TOKENS, padding]),
    "Unflatten": ((1, (2, 3)), {}, [VECTORS]),
    "Upsample": ((), {"scale_factor": 2}, [IMAGES]),
    "Upsample bilinear": (((5, 11),), {"mode": "bilinear"}, [IMAGES]),
}


def _assigned(x, ids):
    y = x * 2
    y[:, 1::2], y[0] = x[:, :3], 7
    z = x.copy()
    z[np.arange(len(x)), ids] = 0
    return y, z, x[np.arange(len(x)), ids]


def _scanned(x):
    def step(state, row):
        inner, _ = lg.scan(lambda total, _: (lg.tanh(total + row), None), state, length=2)
        return inner, inner.sum(-1) * len(x)

    return lg.scan(step, lg.zeros_like(x[:, 0]), x.swapaxes(0, 1))


_UNARY = "sin cos tan sinh cosh arctan arcsinh expm1 exp2 cbrt trunc rint floor sign signbit isfinite isinf deg2rad erf"
_BINARY = "arctan2 hypot copysign fmax fmin fmod remainder floor_divide logaddexp not_equal logical_xor"

FUNCTIONS = {
    "of one": (lambda x: [getattr(lg, name)(x / 4) for name in _UNARY.split()], [VECTORS]),
    "of two": (lambda x, y: [getattr(lg, name)(x, y) for name in _BINARY.split()], [VECTORS] * 2),
    "logarithms": (lambda x: (lg.log2(x), lg.log10(x), lg.log1p(x), x**1.5, lg.logsumexp(x, 1)), [chances]),
    "integers": (lambda i: ((i - 3) // 2, (i - 3) % 4, i << 2, -i >> 1, i & 3, ~i, (i > 1) & ~(i > 4)), [labels(5)]),
    "reductions": (lambda x: (x.mean(), x.var(0), x.prod(1), x.argmax(1), x.argmin(), (x > 0).any(1)), [VECTORS]),
    "over the batch": (lambda x: ((x @ x.T).mean(), x * (1 / len(x)), x + np.ones(x.shape, x.dtype)), [VECTORS]),
    "slices": (lambda x: (x[:, ::-2, 1], x[-1], x[1:], x[::-1], lg.concatenate([x, x]).reshape(-1, 8)), [TOKENS]),
    "movement": (lambda x: (lg.roll(x, 2, 1), lg.tril(x), lg.diagonal(x, -1, 1, 2), lg.tile(x, (2, 1, 2))), [TOKENS]),
    "windows": (lambda x: (lg.sliding_window_view(x, 3, 1), lg.pad(x, 1, "edge")[1:-1], lg.diff(x)), [(B, 5)]),
    "orders": (lambda x: (lg.sort(x), lg.argsort(x, descending=True), lg.topk(x, 2)), [VECTORS]),
    "totals": (lambda x: (x.cumsum(1), (x / 2).cumprod(1), lg.einsum("bij,bkj->kbi", x, x)), [TOKENS]),
    "scattering": (lambda x, i: lg.scatter_add(lg.zeros((6, 6), x.dtype), i, x), [VECTORS, labels()]),
    "segments": (lambda x, i: lg.segment_sum(x, i - 3, 3), [VECTORS, labels()]),
    "warping": (lambda x: nn.functional.grid_sample(x, x[..., :2]), [IMAGES]),
    "assignment": (_assigned, [VECTORS, labels()]),
    "scans": (_scanned, [TOKENS]),
    "checkpoint": (lg.checkpoint(lambda x: lg.tanh(x) * x), [VECTORS]),
    "gradient": (lg.grad(lambda x: lg.sin(x[:, 1::2]).sum()), [VECTORS]),
    "resizing in chunks": (
        lg.grad(lambda x: lg.sin(nn.functional.interpolate(x.rechunk({2: 3}), 13, mode="linear")).sum()),
        [TOKENS],
    ),
}


def _transformer():
    blocks = nn.Sequential(nn.Embedding(6, 8), nn.TransformerBlock(8, 2), nn.TransformerBlock(8, 2), nn.LayerNorm(8))
    return Calling(lambda ids, blocks: blocks(ids) @ blocks[0].weight.T, blocks=blocks)


def _recurrent():
    layers = {"tokens": nn.Embedding(6, 4), "gru": nn.GRU(4, 5), "head": nn.Linear(5, 3)}
    return Calling(lambda ids, tokens, gru, head: head(gru(tokens(ids.T))[1][-1]), **layers)


MODELS = {
    "cnn": (lambda: small_cnn(dropout=0.5), [(B, 1, 8, 8)]),
    "gru": (_recurrent, [labels(40)]),
    "transformer": (_transformer, [labels(7)]),
}
CASES = [*LAYERS, *FUNCTIONS, *MODELS]


def built(case):
    """The module, and the kinds of its inputs."""
    if case in FUNCTIONS:
        return Calling(FUNCTIONS[case][0]), FUNCTIONS[case][1]
    if case in MODELS:
        return perturbed(MODELS[case][0]()), MODELS[case][1]
    arguments, options, kinds = LAYERS[case]
    layer = perturbed(getattr(nn, case.split()[0])(*arguments, **options))
    if case == "CTCLoss":  # its first input alone has the batch second
        return Calling(lambda x, *others, loss: loss(x.swapaxes(0, 1), *others), loss=layer), kinds
    return layer, kinds
