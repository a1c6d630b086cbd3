"""What the scripts in cluster/ do without a cluster."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "cluster/make-certificates.sh"


@pytest.mark.parametrize("name", ["ca.pem", "ca.key", "cert.pem", "key.pem"])
def test_making_certificates_replaces_no_key_or_certificate(name, tmp_path):
    (tmp_path / name).write_text("mine")
    result = subprocess.run([SCRIPT, tmp_path], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and name in result.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}
