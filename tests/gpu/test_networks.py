"""Every layer, loss and optimizer, the loader and checkpoints give on a GPU what they give on the CPU."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import image_loader, plain_step, small_cnn, write_images

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC to compile the kernels of all

ROWS, SIGNALS, IMAGES, IDS = (6, 4), (3, 4, 8), (3, 4, 6, 6), np.array([[0, 3, 3], [5, 1, 0], [2, 2, 4]])
VOLUMES = (2, 4, 4, 4, 4)
OF_TWO = "Bilinear CosineSimilarity PairwiseDistance Transformer TransformerDecoder TransformerDecoderLayer"
ACTIVATIONS = (
    "ReLU ReLU6 LeakyReLU ELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Softplus Hardtanh Hardswish Hardsigmoid GLU PReLU "
    "Identity Dropout Flatten CELU SELU Hardshrink Softshrink Softsign Tanhshrink CosineSimilarity PairwiseDistance"
)
LAYERS = {
    **dict.fromkeys(ACTIVATIONS.split(), (ROWS,)),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Softmin"], (ROWS, 1)),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "BatchNorm1d"], (ROWS, 4)),
    **dict.fromkeys(["MaxPool1d", "AvgPool1d", "AdaptiveAvgPool1d"], (SIGNALS, 2)),
    **dict.fromkeys(["MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d"], (IMAGES, 2)),
    **dict.fromkeys(["Conv1d", "ConvTranspose1d"], (SIGNALS, 4, 2, 3)),
    **dict.fromkeys(["Conv2d", "ConvTranspose2d"], (IMAGES, 4, 2, 3, 2, 1)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (SIGNALS, 8, 3)),
    **dict.fromkeys(["Linear", "RNNCell", "GRUCell", "LSTMCell"], (ROWS, 4, 3)),
    **dict.fromkeys(["PixelShuffle", "PixelUnshuffle", "LocalResponseNorm"], (IMAGES, 2)),
    **dict.fromkeys(["MaxPool3d", "AvgPool3d", "AdaptiveAvgPool3d"], (VOLUMES, 2)),
    **dict.fromkeys(["Conv3d", "ConvTranspose3d"], (VOLUMES, 4, 2, 3, 2, 1)),
    **dict.fromkeys(["TransformerEncoderLayer", "TransformerDecoderLayer"], (SIGNALS, 8, 2, 6)),
    **{
        f"{name}{axes}d": (shape, *arguments)
        for axes, shape in enumerate([SIGNALS, IMAGES, VOLUMES], 1)
        for name, arguments in {
            **dict.fromkeys(["ZeroPad", "ReflectionPad", "ReplicationPad", "CircularPad", "AdaptiveMaxPool"], (3,)),
            **dict.fromkeys(["ConstantPad", "LPPool"], (2, 2)),
            "InstanceNorm": (4,),
            "Dropout": (),
        }.items()
    },
    **{f"MaxUnpool{axes}d": (shape, 2) for axes, shape in enumerate([SIGNALS, IMAGES, VOLUMES], 1)},
    "Unfold": (IMAGES, 2),
    "Fold": (SIGNALS, (3, 5), 2),
    "Threshold": (ROWS, 0.5, -1),
    "Softmax2d": (IMAGES,),
    "BatchNorm3d": (VOLUMES, 4),
    "Bilinear": (ROWS, 4, 4, 3),
    "EmbeddingBag": (IDS, 6, 4),
    "Transformer": (SIGNALS, 8, 2, 1, 1, 6),
    "TransformerEncoder": (SIGNALS, nn.TransformerEncoderLayer(8, 2, 6), 1),
    "TransformerDecoder": (SIGNALS, nn.TransformerDecoderLayer(8, 2, 6), 1),
    "Sequential": (ROWS, nn.Tanh(), nn.Flatten(0)),
    "Unflatten": (ROWS, 1, (2, 2)),
    "Embedding": (IDS, 6, 4),
    "ByteEmbedding": (IDS, 4),
    "GroupNorm": (IMAGES, 2, 4),
    "BatchNorm2d": (IMAGES, 4),
    "Upsample": (IMAGES, (7, 9), None, "bilinear"),
    "MultiheadAttention": (SIGNALS, 8, 2, 0.25),
    "TransformerBlock": (SIGNALS, 8, 2),
    "Mamba3": (SIGNALS, 8, 4, 2, 8),
    "EmpyrealmCore": (IDS, 6, 8),
}
LOSSES = [name for name in nn.__all__ if name.endswith("Loss")]
OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": lambda model: optim.Adam(model.parameters(), lr=0.1),
    "AdamW": lambda model: optim.AdamW(model.parameters(), lr=0.1),
    "RAdam": lambda model: optim.RAdam(model.parameters(), lr=0.1),
    "Adadelta": lambda model: optim.Adadelta(model.parameters()),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1),
    "Adamax": lambda model: optim.Adamax(model.parameters(), lr=0.1),
    "NAdam": lambda model: optim.NAdam(model.parameters(), lr=0.1),
    "RMSprop": lambda model: optim.RMSprop(model.parameters(), momentum=0.5, centered=True),
    "Shampoo": lambda model: optim.Shampoo(model.parameters(), eps=0.1),
    "SparseAdam": lambda model: optim.SparseAdam(model.parameters(), lr=0.1),
    "Yogi": lambda model: optim.Yogi(model.parameters()),
    "Muon": lambda model: optim.Muon([model[0].weight, model[2].weight]),
    "Composite": optim.muon_adamw,
    "NoOp": lambda model: optim.NoOp(model.parameters()),
    "LBFGS": lambda model: optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe"),
}


def data(shape):
    if isinstance(shape, np.ndarray):
        return lg.tensor(shape)
    return lg.tensor(np.random.default_rng(0).standard_normal(shape), requires_grad=True)


def test_no_layer_or_optimizer_is_left_out():
    def kinds(module, base):
        return {name for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}

    holders = {"Module", "ModuleDict", "ModuleList", "ParameterList"}  # they compute nothing
    assert kinds(nn, nn.Module) - holders == {*LAYERS, *LOSSES}
    assert kinds(optim, optim.Optimizer) - {"Optimizer"} == set(OPTIMIZERS)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name, like_the_cpu):
    def results():
        shape, *arguments = LAYERS[name]
        layer, x = getattr(nn, name)(*arguments).astype("float64"), data(shape)
        inputs = (x, x[::-1]) if name in OF_TWO.split() else (x,)
        if name.startswith("MaxUnpool"):
            inputs = getattr(nn, name.replace("Unp", "P"))(2, return_indices=True)(x)
        y = layer(x, x, x, need_weights=False) if name == "MultiheadAttention" else layer(*inputs)
        y = y[0] if isinstance(y, tuple) else y
        (y * np.random.default_rng(1).standard_normal(y.shape)).sum().backward()
        return [y, *layer.state_dict().values(), *(t.grad for t in [x, *layer.parameters()] if t.grad is not None)]

    like_the_cpu(results, 1e-4)  # initial weights are drawn in float32


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient(name, like_the_cpu):
    def results():
        x, random = data(ROWS), np.random.default_rng(1)
        labels, signs = random.integers(0, 4, 6), random.choice([-1.0, 1.0], ROWS)
        others = {
            **dict.fromkeys(["CrossEntropyLoss", "NLLLoss", "MultiMarginLoss", "LinearCrossEntropyLoss"], (labels,)),
            **dict.fromkeys(["GaussianNLLLoss", "TripletMarginLoss"], random.random((2, *ROWS))),
            "MarginRankingLoss": (random.random(ROWS), signs),
            "CosineEmbeddingLoss": (random.random(ROWS), signs[:, 0]),
            "MultiLabelMarginLoss": (random.integers(-1, 4, ROWS),),
            "CTCLoss": ([1, 2], [6], [2]),
        }.get(name, (random.random(ROWS),))
        layer = getattr(nn, name)(*(4, 4) * (name == "LinearCrossEntropyLoss")).double()
        layer.load_state_dict({key: random.random(value.shape) for key, value in layer.state_dict().items()})
        loss = layer(nn.functional.sigmoid(x), *map(lg.tensor, others))
        loss.backward()
        return loss, x.grad

    like_the_cpu(results)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_steps(name, like_the_cpu):
    def results():
        model, x = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4)).astype("float64"), data(ROWS).detach()
        optimizer = OPTIMIZERS[name](model)
        assert isinstance(optimizer, getattr(optim, name))

        def closure():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), x)
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure) if name == "LBFGS" else plain_step(model, optimizer, x, x, nn.functional.mse_loss)
        return list(model.parameters())

    like_the_cpu(results, 1e-5)


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_the_trainer_with_a_loader_resumes_from_a_checkpoint(precision, like_the_cpu, tmp_path_factory):
    def results():
        folder = tmp_path_factory.mktemp("run")
        write_images(folder / "data.zarr")
        losses = []
        for steps in (2, 3):
            model = small_cnn(dropout=0.2)
            optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
            options = {"precision": precision, "checkpoint": folder / "checkpoints", "progress": False}
            trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, **options)
            losses.append(trainer.fit(image_loader(folder / "data.zarr", shuffle=True), steps=steps).losses)
        assert losses[-1][:2] == losses[-2]  # the second model began with other weights
        loaded = small_cnn()
        model.save(folder / "model")
        loaded.load(folder / "model")
        return [np.array(losses[-1]), *loaded.parameters()]

    like_the_cpu(results, 1e-2 if precision else 1e-4)
