"""What the scripts in cluster/ do without a cluster."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).parents[2] / "cluster"


@pytest.mark.parametrize("name", ["ca.pem", "ca.key", "cert.pem", "key.pem"])
def test_making_certificates_replaces_no_key_or_certificate(name, tmp_path):
    (tmp_path / name).write_text("mine")
    result = subprocess.run([SCRIPTS / "make-certificates.sh", tmp_path], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and name in result.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_ending_the_cluster_ends_even_a_process_that_will_not_stop(tmp_path):
    stand_ins = {"REMOTE": 'exec bash -c "$2"', "PYTHON": "trap '' TERM; echo $$ >&2; exec sleep 100"}
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = os.environ | {name: str(tmp_path / name) for name in stand_ins} | {"GRACE": "1"}
    command = [SCRIPTS / "start.sh", tmp_path, "127.0.0.1", "127.0.0.1"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as cluster:
        scheduler_and_worker = [psutil.Process(int(cluster.stderr.readline())) for _ in range(2)]
        cluster.terminate()
        cluster.wait(30)
    assert not any(process.is_running() for process in scheduler_and_worker)
