"""Hosts that are network namespaces on one bridge, with no way out. Each has its own processes and mounts."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
CLIENT, SCHEDULER, *WORKERS = HOSTS = [f"10.77.0.{number}" for number in range(1, 11)]

# Stands in for ssh. Without each other's /proc, the hosts cannot share memory; nor do they see the client's own folder.
REMOTE = """#!/bin/sh
exec ip netns exec {prefix}-$1 unshare --pid --fork --kill-child --mount-proc \\
    bash -c "mount -t tmpfs none {private} && $2"
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="session")
def prefix():
    """Of the namespaces' names, which end in their addresses."""
    if os.geteuid() or not all(map(shutil.which, ["ip", "unshare", "openssl"])):
        pytest.skip("needs root, iproute2, unshare and openssl")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("this root may not make namespaces")
    prefix = f"locograd-{uuid.uuid4().hex[:8]}"
    with ExitStack() as at_end:
        for name in ("switch", *HOSTS):
            ip(f"netns add {prefix}-{name}")
            at_end.callback(ip, f"netns delete {prefix}-{name}")
        ip(f"-n {prefix}-switch link add name hub up type bridge")
        for number, host in enumerate(HOSTS):
            ip(f"-n {prefix}-switch link add port{number} type veth peer name eth0 netns {prefix}-{host}")
            ip(f"-n {prefix}-switch link set port{number} master hub up")
            for command in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {prefix}-{host} {command}")
        yield prefix


@pytest.fixture(scope="session")
def report(prefix, tmp_path_factory):
    """What `tests.runtime.network.client` finds on a cluster that the scripts in cluster/ have started."""
    folder = tmp_path_factory.mktemp("network")
    (folder / "private").mkdir()
    (remote := folder / "remote").write_text(REMOTE.format(prefix=prefix, private=folder / "private"))
    remote.chmod(0o755)
    subprocess.run([ROOT / "cluster/make-certificates.sh", folder / "tls"], check=True, capture_output=True)
    options = ["--nworkers", "1", "--no-nanny", "--memory-limit", "600MiB", "--local-directory", folder / "dask"]
    with open(folder / "cluster.log", "w") as log:
        cluster = subprocess.Popen(
            [ROOT / "cluster/start.sh", folder / "tls", SCHEDULER, *WORKERS, "--", *options],
            env=os.environ | {"REMOTE": str(remote), "PYTHON": sys.executable},
            stdout=log,
            stderr=log,
        )
    try:
        client = [sys.executable, "-m", "tests.runtime.network.client", f"tls://{SCHEDULER}:8786", folder]
        files = {"CA_FILE": "ca.pem", "CLIENT__CERT": "cert.pem", "CLIENT__KEY": "key.pem"}
        tls = [f"DASK_DISTRIBUTED__COMM__TLS__{name}={folder / 'tls' / file}" for name, file in files.items()]
        there = ["ip", "netns", "exec", f"{prefix}-{CLIENT}", "env", f"DASK_CONFIG={ROOT / 'cluster/dask.yaml'}", *tls]
        subprocess.run([*there, *client], cwd=ROOT, check=True, timeout=550)
    finally:
        cluster.terminate()
        cluster.wait(60)
    found = json.loads((folder / "report.json").read_text())
    found["left running"] = [
        pid for host in HOSTS for pid in subprocess.check_output(["ip", "netns", "pids", f"{prefix}-{host}"]).split()
    ]
    return found
