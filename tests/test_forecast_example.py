"""The U-Net example runs, small, and writes labelled forecasts that are better than none."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import xarray as xr

ROOT = Path(__file__).parent.parent
SCRIPT = str(ROOT / "examples" / "forecast_unet.py")


def test_the_forecast_is_labelled_and_beats_assuming_no_change(tmp_path):
    runpy.run_path(SCRIPT)["write_eddies"](tmp_path / "ocean.zarr", frames=61, size=15)
    arguments = "--data ocean.zarr --width 6 --depth 1 --epochs 8 --batch-size 8 --lr 0.03 --locales 2"
    finished = subprocess.run(
        [sys.executable, SCRIPT, *arguments.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert finished.returncode == 0, finished.stderr
    field, forecast = (
        xr.open_zarr(tmp_path / name, consolidated=False).sst.load() for name in ("ocean.zarr", "forecast.zarr")
    )
    truth = field[49:]
    xr.testing.assert_identical(forecast * 0, truth * 0)  # the labels, and the island
    assert forecast.attrs == {"units": "K"}
    assert ((forecast - truth) ** 2).mean() < ((truth - field.shift(time=1)) ** 2).mean() / 4
