"""The examples that fit arrays run, small, and find what their data hides."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def printed(script, arguments):
    command = [sys.executable, str(ROOT / "examples" / script), *arguments.split()]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert finished.returncode == 0, finished.stderr
    return {name: float(value) for name, value in (line.split(": ") for line in finished.stdout.splitlines())}


@pytest.mark.slow
def test_logistic_regression_finds_the_coefficients():
    result = printed("logistic_regression.py", "--rows 12000 --features 5 --chunk 4000 --locales 0")
    assert result["largest error in a coefficient"] < 0.08
    assert result["accuracy"] > 0.72
    assert result["passes over the data"] < 20


@pytest.mark.slow
def test_matrix_factorisation_fills_the_gaps_to_below_the_noise():
    result = printed("matrix_factorisation.py", "--rows 120 --columns 80 --rank 2 --chunk 60 --locales 0")
    assert result["error in the gaps"] < 0.1 < 1 < result["spread of the values"]


@pytest.mark.slow
def test_a_diffusivity_field_is_recovered_and_plotted(tmp_path):
    result = printed("diffusivity.py", f"--size 24 --steps 18 --iterations 8 --plot {tmp_path / 'plot.png'}")
    assert result["error, over that of the first guess"] < 0.5
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_4dvar_fills_the_gaps_and_fits_to_about_the_noise(tmp_path):
    options = f"--size 18 --images 4 --cloud-cover 0.5 --iterations 12 --plot {tmp_path / 'plot.png'}"
    result = printed("spectral_4dvar.py", options)
    assert 0.8 < result["residual, over the noise"] < 1.3
    assert result["error in the gaps, over the signal"] < 0.3


@pytest.mark.large
def test_a_waveform_inversion_fits_its_data_in_physical_units(tmp_path):
    result = printed("waveform_inversion.py", f"--size 28 --shots 4 --iterations 7 --plot {tmp_path / 'plot.png'}")
    assert result["misfit, over that of the first guess"] < 0.03
    assert result["error, over that of the first guess"] < 0.8
