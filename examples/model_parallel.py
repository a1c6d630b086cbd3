"""Train a network that no one worker could hold, by sharding its weights or by spreading out its layers.

python examples/model_parallel.py --locales 4 --memory 2GiB --width 4096 --depth 11
"""

import argparse

import numpy as np
from dask.utils import format_bytes

import locograd as lg
from locograd import nn, optim

FEATURES, CLASSES = 32, 10


def build(width: int, depth: int) -> nn.Sequential:
    """Initial values are lazy, so this takes no memory however large the layers are."""
    layers = [nn.Linear(FEATURES, width, activation="relu")]
    layers += [nn.Linear(width, width, activation="relu") for _ in range(depth)]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


def shard_weights(model: nn.Sequential, width: int) -> None:
    """A layer split by outputs feeds one split by inputs, so only every second layer needs an exchange."""
    part = -(-width // len(lg.locales()))
    model.shard({f"{i}.weight": {i % 2: part} for i in range(len(model) - 1)})


def place_layers(model: nn.Sequential) -> None:
    locales = lg.locales()
    for i, layer in enumerate(model):
        layer.to(locales[i * len(locales) // len(model)])


def train(options: argparse.Namespace) -> list[float]:
    lg.random.seed(0)
    random = np.random.default_rng(0)
    x = random.normal(size=(options.batch_size, FEATURES)).astype("float32")
    labels = (x @ random.normal(size=(FEATURES, CLASSES))).argmax(1)

    model = build(options.width, options.depth)
    if options.layout == "weights":
        shard_weights(model, options.width)
    elif options.layout == "layers":
        place_layers(model)
    print(f"parameters and Adam's state: {format_bytes(3 * 4 * model.num_parameters())}")

    optimizer = optim.Adam(model.parameters(), lr=0.1 / options.width)
    trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, progress=False)
    losses = trainer.fit(lg.DataLoader(x, labels, batch_size=options.batch_size), steps=options.steps).losses
    print(f"loss: {losses[0]:.4f} at first, {losses[-1]:.4f} after {len(losses)} steps")
    return losses


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layout", choices=["weights", "layers", "whole"], default="weights")
    parser.add_argument("--locales", type=int, default=2)
    parser.add_argument("--memory", default="auto", help="of each worker, such as 2GiB")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    with lg.local_cluster(options.locales, memory_limit=options.memory):
        train(options)
