"""`cluster/slurm.py` on a real SLURM of one node, whose only job ends in the middle of a training loop."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = [pytest.mark.slurm, pytest.mark.timeout(400)]


@pytest.mark.parametrize(
    ("options", "state"),
    [({"lifetime": "25s", "stagger": "5s"}, "COMPLETED"), ({"walltime": "00:01:00"}, "TIMEOUT")],
    ids=["its workers retire", "its wall time is up"],
)
def test_training_goes_on_in_the_next_job(tmp_path, options, state):
    alone = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    client = [sys.executable, "-m", "tests.runtime.slurm.client", tmp_path, json.dumps(options)]
    # Under a shell, since the first process of a namespace must collect those that lose their parents.
    command = [*alone, "bash", "-c", '"$@"; exit', "bash", *client]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=380)
    print(report := json.loads((tmp_path / "report.json").read_text()))
    assert len(report["first"]) == 2 and all(address.startswith("tls://") for address in report["first"])
    assert report["jobs"][0] == state and report["steps before"] > 10
    assert report["deviation"] < 1e-12
