"""The networks that are timed, each built from ``locograd.nn`` or from ``torch.nn``, and their data."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import locograd as lg

STEPS = 24  # of a round
CHECKED = 8  # float32 runs drift apart, so only the first losses are compared
CONTEXT, WIDTH, HEADS, BLOCKS = 128, 128, 4, 4  # of gpt
TISSUES = 4  # the classes of unet


def torch_block(nn: Any) -> Any:
    """`TransformerBlock` as fast PyTorch code writes it: one projection, and flash attention."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.attention_norm, self.feed_forward_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, HEADS)  # only for its parameters
            self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

        def forward(self, x: Any) -> Any:
            weight, bias = self.attention.in_proj_weight, self.attention.in_proj_bias
            parts = nn.functional.linear(self.attention_norm(x), weight, bias).split(WIDTH, 2)
            heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.attention.out_proj(mixed.transpose(1, 2).flatten(2))
            return x + self.feed_forward(self.feed_forward_norm(x))

    return Block()


def gpt(nn: Any) -> Any:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.ByteEmbedding(WIDTH) if nn is lg.nn else nn.Embedding(256, WIDTH)
            self.positions = nn.Embedding(CONTEXT, WIDTH)
            blocks = (nn.TransformerBlock(WIDTH, HEADS) if nn is lg.nn else torch_block(nn) for _ in range(BLOCKS))
            self.blocks = nn.Sequential(*blocks)
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

        def forward(self, text: Any) -> Any:
            return self.head(self.norm(self.blocks(self.tokens(text) + self.positions.weight)))

    return Model()


def loss_of(nn: Any, logits: Any, labels: Any) -> Any:
    if logits.ndim == 3:  # of text, whose classes are last
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
    return nn.functional.cross_entropy(logits, labels)


def mlp(nn: Any) -> Any:
    return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))


def deep(nn: Any) -> Any:
    hidden = (layer for _ in range(8) for layer in (nn.GELU(), nn.Linear(640, 640)))
    return nn.Sequential(nn.Linear(784, 640), *hidden, nn.Linear(640, 10))


def cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def resnet(nn: Any) -> Any:
    def normalised(inward: int, outward: int, stride: int = 1) -> list[Any]:
        return [nn.Conv2d(inward, outward, 3, stride, 1, bias=False), nn.BatchNorm2d(outward)]

    class Block(nn.Module):
        def __init__(self, channels: int) -> None:
            super().__init__()
            self.branch = nn.Sequential(*normalised(channels, channels), nn.ReLU(), *normalised(channels, channels))

        def forward(self, x: Any) -> Any:
            return nn.functional.relu(x + self.branch(x))

    return nn.Sequential(
        *(*normalised(3, 16), nn.ReLU(), Block(16)),
        *(*normalised(16, 32, 2), nn.ReLU(), Block(32)),
        *(*normalised(32, 64, 2), nn.ReLU(), Block(64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def gru(nn: Any) -> Any:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.head = nn.Embedding(256, 64), nn.Linear(256, 256)
            self.recurrence = nn.GRU(64, 256, batch_first=True)

        def forward(self, text: Any) -> Any:
            return self.head(self.recurrence(self.tokens(text))[0])

    return Model()


def lstm(nn: Any) -> Any:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.head = nn.Embedding(256, 128), nn.Linear(256, 256)
            self.recurrence = nn.LSTM(128, 256, num_layers=2, batch_first=True)

        def forward(self, text: Any) -> Any:
            return self.head(self.recurrence(self.tokens(text))[0])

    return Model()


def separable(nn: Any) -> Any:
    def block(inward: int, outward: int, stride: int) -> list[Any]:
        depthwise = nn.Conv2d(inward, inward, 3, stride, 1, groups=inward, bias=False)
        pointwise = nn.Conv2d(inward, outward, 1, bias=False)
        return [depthwise, nn.BatchNorm2d(inward), nn.ReLU(), pointwise, nn.BatchNorm2d(outward), nn.ReLU()]

    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(*block(32, 64, 1), *block(64, 128, 2), *block(128, 128, 1), *block(128, 256, 2), *block(256, 256, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)),
    )


def strided(nn: Any) -> Any:
    def layer(inward: int, outward: int, size: int, stride: int) -> list[Any]:
        return [nn.Conv2d(inward, outward, size, stride, size // 2), nn.BatchNorm2d(outward), nn.SiLU()]

    return nn.Sequential(
        *(*layer(3, 24, 5, 1), *layer(24, 48, 5, 2), *layer(48, 48, 3, 1), *layer(48, 96, 5, 2), *layer(96, 96, 3, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)),
    )


def vit(nn: Any) -> Any:
    width = 192

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.patches = nn.Conv2d(3, width, 4, 4)
            self.summary, self.positions = nn.Embedding(1, width), nn.Embedding(65, width)
            options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
            self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 3, 4 * width, **options) for _ in range(4)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

        def forward(self, images: Any) -> Any:
            patches = self.patches(images).reshape(len(images), width, -1).mT
            summary = arrays.broadcast_to(self.summary.weight, (len(images), 1, width))
            tokens = arrays.concatenate([summary, patches], 1) + self.positions.weight
            return self.head(self.norm(self.blocks(tokens)[:, 0]))

    arrays = lg if nn is lg.nn else import_module("torch")
    return Model()


def unet(nn: Any) -> Any:
    def level(inward: int, outward: int) -> Any:
        return nn.Sequential(
            *(nn.Conv3d(inward, outward, 3, padding=1, bias=False), nn.InstanceNorm3d(outward, affine=True)),
            nn.LeakyReLU(inplace=True),
            *(nn.Conv3d(outward, outward, 3, padding=1, bias=False), nn.InstanceNorm3d(outward, affine=True)),
            nn.LeakyReLU(inplace=True),
        )

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder, self.bottom = nn.ModuleList([level(1, 16), level(16, 32)]), level(32, 64)
            self.ups = nn.ModuleList([nn.ConvTranspose3d(64, 32, 2, 2), nn.ConvTranspose3d(32, 16, 2, 2)])
            self.decoder = nn.ModuleList([level(64, 32), level(32, 16)])
            self.pool, self.head = nn.MaxPool3d(2), nn.Conv3d(16, TISSUES, 1)

        def forward(self, x: Any) -> Any:
            skips = []
            for encode in self.encoder:
                skips.append(encode(x))
                x = self.pool(skips[-1])
            x = self.bottom(x)
            for up, decode in zip(self.ups, self.decoder, strict=True):
                x = decode(concatenate([skips.pop(), up(x)], 1))
            return self.head(x)

    concatenate = lg.concatenate if nn is lg.nn else import_module("torch").cat
    return Model()


class Network(NamedTuple):
    """`products` has, for a step's forward pass, the rows, depth and columns of each matrix product."""

    build: Callable[[Any], Any]
    batch: int
    row: tuple[int, ...]
    is_text: bool = False
    products: tuple[tuple[int, int, int], ...] = ()
    steps: int = STEPS


_BLOCK = ((2048, 128, 384), (2048, 128, 128), (2048, 128, 512), (2048, 512, 128))
NETWORKS = {
    "mlp": Network(mlp, 512, (784,), products=((512, 784, 1024), (512, 1024, 1024), (512, 1024, 10))),
    "cnn": Network(cnn, 256, (1, 28, 28), products=((256 * 784, 9, 32), (256 * 196, 288, 64), (256, 3136, 128))),
    "gpt": Network(gpt, 16, (CONTEXT,), True, (*_BLOCK * BLOCKS, (2048, 128, 256))),
    "unet": Network(unet, 4, (1, 32, 32, 32), steps=CHECKED),
    "odd-cnn": Network(cnn, 171, (1, 28, 28)),
    "resnet": Network(resnet, 64, (3, 32, 32)),
    "gru": Network(gru, 32, (64,), True),
    "lstm": Network(lstm, 32, (64,), True),
    "separable": Network(separable, 64, (3, 32, 32)),
    "strided": Network(strided, 64, (3, 32, 32)),
    "vit": Network(vit, 32, (3, 32, 32)),
}
_BETWEEN_HOSTS = {"deep": Network(deep, 512, (784,))}


@dataclass(frozen=True)
class Workload:
    name: str
    folder: Path

    @property
    def network(self) -> Network:
        return (NETWORKS | _BETWEEN_HOSTS)[self.name]

    def weights(self) -> dict[str, Any]:
        return dict(np.load(self.folder / "weights.npz"))

    def batches(self) -> list[tuple[Any, Any]]:
        with np.load(self.folder / "batches.npz") as data:
            return list(zip(data["inputs"], data["labels"], strict=True))

    def loader(self, persisted: bool = False) -> lg.DataLoader:
        inputs, labels = (lg.from_zarr(self.folder / "data.zarr", name) for name in ("inputs", "labels"))
        if persisted:
            inputs, labels = inputs.persist(), labels.persist()
        if not self.network.is_text:
            inputs = inputs.astype("float32") / 255
        return lg.DataLoader(inputs, labels, batch_size=self.network.batch, shuffle=True, seed=0)

    def prepare(self, steps: int | None = None, persisted: bool = False) -> None:
        """A store of one epoch's rows, initial weights, and the first epoch's batches ready-made for the peers."""
        network, random = self.network, np.random.default_rng(0)
        rows = network.batch * (steps or network.steps)
        inputs = random.integers(0, 256, (rows, *network.row), "uint8")
        if len(network.row) == 4:  # each voxel has a class
            labels = inputs[:, 0] // (256 // TISSUES)
        else:
            labels = np.roll(inputs, -1, 1) if network.is_text else random.integers(0, 10, rows)
        for name, array in {"inputs": inputs, "labels": labels}.items():
            lg.tensor(array, chunks={0: min(1024, rows // 8)}).to_zarr(self.folder / "data.zarr", name)
        lg.random.seed(0)
        network.build(lg.nn).save(self.folder / "weights.npz")
        inputs, labels = zip(*(lg.compute(*batch) for batch in self.loader(persisted)), strict=True)
        np.savez(self.folder / "batches.npz", inputs=inputs, labels=labels)
