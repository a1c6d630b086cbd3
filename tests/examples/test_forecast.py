"""The U-Net example runs, small, and writes labelled forecasts that are better than none."""

import runpy
import sys
from pathlib import Path

import pytest
import xarray as xr

SCRIPT = str(Path(__file__).parents[2] / "examples" / "forecast_unet.py")


@pytest.mark.parametrize(
    ("size", "arguments"),
    [
        (11, "--width 3 --depth 1 --epochs 6 --batch-size 3 --lr 0.03 --locales 0"),  # too small to wait for kernels
        pytest.param(31, "--epochs 15 --batch-size 8 --locales 2", marks=pytest.mark.large),
    ],
)
def test_the_forecast_is_labelled_and_beats_assuming_no_change(size, arguments, tmp_path, monkeypatch):
    example = runpy.run_path(SCRIPT)
    stores = ["--data", str(tmp_path / "ocean.zarr"), "--output", str(tmp_path / "forecast.zarr")]
    monkeypatch.setattr(sys, "argv", [SCRIPT, *stores, *arguments.split()])
    example["write_eddies"](tmp_path / "ocean.zarr", frames=61, size=size)
    example["main"]()
    field, forecast = (
        xr.open_zarr(tmp_path / name, consolidated=False).sst.load() for name in ("ocean.zarr", "forecast.zarr")
    )
    truth = field[49:]
    xr.testing.assert_equal(forecast * 0, truth * 0)  # the labels, and the island
    assert forecast.attrs == {"units": "K"}
    assert ((forecast - truth) ** 2).mean() < ((truth - field.shift(time=1)) ** 2).mean() / 4
