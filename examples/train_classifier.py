"""Write images to zarr, train a convolutional network on them across locales, and test it.

By default the images are the 8x8 digits that scikit-learn ships (from the UCI repository's optical
recognition set, by Alpaydin and Kaynak). With --data they are MNIST-style IDX files.
"""

import argparse
import gzip
import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from distributed import Client

import locograd as lg
from locograd import nn, optim

Split = tuple[np.ndarray, np.ndarray]  # uint8 images and their labels


def digits() -> dict[str, Split]:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = (data.images * (255 / 16)).round().astype("uint8")
    held_out = np.arange(len(images)) % 5 == 0
    return {"train": (images[~held_out], data.target[~held_out]), "test": (images[held_out], data.target[held_out])}


def read_idx(folder: Path, name: str) -> np.ndarray:
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    path = next((folder / spelling for spelling in spellings if (folder / spelling).is_file()), None)
    if path is None:
        sys.exit(f"{folder} has neither {name} nor {name}.gz")
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (EOFError, OSError) as error:
        sys.exit(f"{path} is damaged: {error}")
    if len(raw) < 8 or not raw.startswith(b"\0\0\x08"):
        sys.exit(f"{path} is not an IDX file of unsigned bytes")
    shape = [int.from_bytes(raw[4 * axis : 4 * axis + 4]) for axis in range(1, raw[3] + 1)]
    values = np.frombuffer(raw[4 + 4 * len(shape) :], "uint8")
    if len(values) != math.prod(shape):
        sys.exit(f"{path} should hold {math.prod(shape)} values for shape {shape}, but holds {len(values)}")
    return values.reshape(shape)


def idx_files(folder: Path) -> dict[str, Split]:
    return {
        split: (read_idx(folder, f"{prefix}-images-idx3-ubyte"), read_idx(folder, f"{prefix}-labels-idx1-ubyte"))
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }


def write_store(store: Path, splits: dict[str, Split], sort_by_label: bool) -> None:
    for split, (images, labels) in splits.items():
        order = np.argsort(labels, kind="stable") if sort_by_label else slice(None)
        chunks = {0: 1000}
        lg.tensor(images[order, None], chunks=chunks).to_zarr(store, f"{split}/images", overwrite=True)
        lg.tensor(labels[order], chunks=chunks).to_zarr(store, f"{split}/labels", overwrite=True)


def loader(store: Path, split: str, batch_size: int, seed: int) -> lg.DataLoader:
    images, labels = lg.from_zarr(store, f"{split}/images"), lg.from_zarr(store, f"{split}/labels")
    pixels = images.astype("float32") / 255
    return lg.DataLoader(pixels, labels, batch_size=batch_size, shuffle=split == "train", seed=seed)


def network(height: int, width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--locales", type=int, default=2, help="workers to start on this machine (default: 2)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster instead")
    parser.add_argument("--data", metavar="DIR", type=Path, help="a folder of MNIST-style IDX files")
    parser.add_argument("--store", type=Path, help="where to write; all workers must see it (default: temporary)")
    parser.add_argument("--sort-by-label", action="store_true", help="store the rows in the worst order for shuffling")
    parser.add_argument("--epochs", type=int, help="default: 20, or 3 with --data")
    parser.add_argument("--batch-size", type=int, help="default: 64, or 256 with --data")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    splits = idx_files(options.data) if options.data else digits()
    epochs = options.epochs or (3 if options.data else 20)
    batch_size = options.batch_size or (256 if options.data else 64)
    images, labels = splits["train"]

    with (
        tempfile.TemporaryDirectory() as scratch,
        Client(options.scheduler) if options.scheduler else lg.local_cluster(options.locales),
    ):
        store = options.store or Path(scratch) / "images.zarr"
        write_store(store, splits, options.sort_by_label)

        lg.random.seed(options.seed)
        model = network(*images.shape[1:], classes=int(labels.max()) + 1)
        optimizer = optim.AdamW(model.parameters(), lr=options.lr)
        trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, metrics=[lg.metrics.Accuracy()])
        print(f"training {model.num_parameters():,} parameters on {len(lg.locales())} locales", flush=True)
        started = time.perf_counter()
        trainer.fit(loader(store, "train", batch_size, options.seed), epochs=epochs)
        print(f"trained in {time.perf_counter() - started:.1f} s")
        print(f"held-out accuracy: {trainer.evaluate(loader(store, 'test', 500, 0))['accuracy']:.2%}")


if __name__ == "__main__":
    main()
