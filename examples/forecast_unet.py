"""Train a small U-Net to forecast the next frame of a gridded field, and write its forecasts to labelled zarr.

The field is read from zarr a batch at a time, and the (t, t + 1) pairs are two slices of it that are never
materialised. By default it is made up: eddies carried by a jet, around an island of missing values.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import locograd as lg
from locograd import nn, optim
from locograd.nn import functional


def block(inward: int, outward: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inward, outward, 3, padding="same", bias=False), nn.BatchNorm2d(outward), nn.ReLU())


class UNet(nn.Module):
    """Gives the next frames of ``(batch, height, width)`` frames, as a change to them. Missing cells give junk."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.first = block(2, width)
        self.down = nn.ModuleList(block(narrow, 2 * narrow) for narrow in widths[:-1])
        self.up = nn.ModuleList(block(3 * narrow, narrow) for narrow in reversed(widths[:-1]))
        self.last = nn.Conv2d(width, 1, 1)
        nn.init.zeros_(self.last.weight)  # so the first forecast is that nothing changes
        nn.init.zeros_(self.last.bias)

    def forward(self, frames: lg.Tensor) -> lg.Tensor:
        # A convolution would spread NaN, so the network sees zeros, and a channel that says where they are.
        known = lg.nan_to_num(frames)
        levels = [self.first(lg.stack([known, lg.isnan(frames)], axis=1))]
        for layer in self.down:
            levels.append(layer(functional.max_pool2d(levels[-1], 2, ceil_mode=True)))
        x = levels.pop()
        for layer, skipped in zip(self.up, reversed(levels), strict=True):
            x = layer(lg.concatenate([functional.interpolate(x, skipped.shape[-2:]), skipped], axis=1))
        return known + self.last(x)[:, 0]


def masked_error(forecast: lg.Tensor, truth: lg.Tensor) -> lg.Tensor:
    return lg.nanmean((forecast - truth) ** 2)


def write_eddies(store: Path, frames: int, size: int) -> None:
    random = np.random.default_rng(0)
    y, x = np.mgrid[:size, :size] / size
    steps = da.arange(frames, chunks=16)[:, None, None]
    drift = (steps + 2 * np.sin(2 * np.pi * y)) / size  # a cell eastwards each frame, along a meander
    field = sum(
        np.sin(2 * np.pi * (along * (x - drift) + across * y) + phase)
        for along, across, phase in random.uniform((0.5, -2, 0), (3, 2, 6), (6, 3))
    )
    island = (x - 0.6) ** 2 + (y - 0.4) ** 2 < 0.01
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(frames) * np.timedelta64(1, "D"),
        "lat": np.linspace(30, 45, size),
        "lon": np.linspace(-70, -55, size),
    }
    values = da.where(island, np.nan, 290 + field).astype("float32")
    sst = xr.DataArray(values, coordinates, list(coordinates), name="sst", attrs={"units": "K"})
    sst.to_zarr(store, consolidated=False)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a zarr store that xarray opens (default: a made-up one)")
    parser.add_argument("--variable", default="sst", help="its dimensions are time and two of space")
    parser.add_argument("--output", type=Path, default=Path("forecast.zarr"), help="default: %(default)s")
    parser.add_argument("--frames", type=int, default=400, help="of the made-up field")
    parser.add_argument("--size", type=int, default=32, help="cells along each side of the made-up field")
    parser.add_argument("--width", type=int, default=8, help="channels of the first level")
    parser.add_argument("--depth", type=int, default=2, help="times that the grid is halved")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--locales", type=int, default=2, help="0 runs it in this process")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; remove it, or give another --output")
    return options


def main() -> None:
    options = parse_arguments()
    cluster = lg.local_cluster(options.locales) if options.locales else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as scratch, cluster:
        store = options.data or Path(scratch) / "ocean.zarr"
        if not options.data:
            write_eddies(store, options.frames, options.size)
        field = lg.from_zarr(store, options.variable).astype("float32")
        split = len(field) * 4 // 5  # the frames from here on are held out
        mean, spread = map(float, lg.compute(lg.nanmean(field[:split]), lg.nanstd(field[:split])))
        scaled = (field - mean) / spread
        past, future = scaled[:split], scaled[split:]

        lg.random.seed(0)
        model = UNet(options.width, options.depth)
        trainer = lg.Trainer(model, optim.Adam(model.parameters(), lr=options.lr), masked_error)
        pairs = lg.DataLoader(past[:-1], past[1:], batch_size=options.batch_size, shuffle=True, drop_last=True)
        trainer.fit(pairs, epochs=options.epochs)

        # Each forecast gets the labels of the frame that it is for.
        truth = xr.open_zarr(store, consolidated=False)[options.variable][split + 1 :]
        forecast = lg.where(lg.isnan(future[:-1]), np.nan, trainer.predict(future[:-1]) * spread + mean)
        lg.to_xarray(truth.drop_encoding().copy(data=forecast)).to_zarr(options.output, consolidated=False)

        written = lg.from_zarr(options.output, options.variable)
        errors = lg.compute(*(masked_error(guess, field[split + 1 :]) for guess in (written, field[split:-1])))
    print(f"error of the forecast: {errors[0] ** 0.5:.4f}")
    print(f"error of assuming no change: {errors[1] ** 0.5:.4f}")


if __name__ == "__main__":
    main()
