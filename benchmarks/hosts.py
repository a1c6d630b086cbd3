"""Training on two hosts, against DDP on the same link. The hosts are network namespaces, so this needs root."""

import ctypes
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Client

import locograd as lg
from benchmarks import networks, torch_peers
from benchmarks.harness import Round, race, report_ratio
from benchmarks.models import STEPS, Workload

# The network, and the link's rate in each direction.
WORKLOADS = {"hosts-mlp": ("mlp", None), "hosts-mlp-1g": ("mlp", "1gbit"), "hosts-deep": ("deep", "2gbit")}
ADDRESSES = ("10.78.0.1", "10.78.0.2")
INTERFACE = "eth0"
ROUNDS = 15  # on a shared machine, one round's ratio is good to about a tenth
_CLONE_NEWNET = 0x40000000
_SETTINGS = Path(__file__).parents[1] / "cluster" / "dask.yaml"


def _call(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def two_hosts(rate: str | None) -> Iterator[list[str]]:
    """The names of two new namespaces, joined by a veth pair and with no other way out."""
    hosts = [f"locograd-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as at_end:
        for host in hosts:
            _call(f"ip netns add {host}")
            at_end.callback(_call, f"ip netns delete {host}")
        _call(f"ip -n {hosts[0]} link add {INTERFACE} type veth peer name {INTERFACE} netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev {INTERFACE}", f"link set {INTERFACE} up", "link set lo up"):
                _call(f"ip -n {host} {command}")
            if rate:
                _call(f"tc -n {host} qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms")
        yield hosts


def move_to(hosts: list[str], number: int) -> None:
    """Moves this thread, and those that it starts, to one of the hosts."""
    with open(f"/run/netns/{hosts[number]}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def _sharing_peers(dask_worker: Any) -> list[int]:
    exchanges = [executor.exchange for executor in dask_worker.extensions["locograd"].executors.values()]
    return [len(exchange.shared.peers) if exchange.shared else 0 for exchange in exchanges]


@contextmanager
def cluster_on(hosts: list[str], folder: Path, port: int) -> Iterator[Client]:
    """A worker on each host, and the scheduler and this client on the first. None sees the others' processes."""
    move_to(hosts, 0)
    scheduler = f"tcp://{ADDRESSES[0]}:{port}"
    variables = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    variables |= {"DASK_CONFIG": str(_SETTINGS), "DASK_LOGGING__DISTRIBUTED": "error"}
    worker = ["worker", scheduler, "--nthreads", "1", "--no-nanny", "--local-directory", str(folder)]
    with ExitStack() as at_end:
        for number, role in ((0, ["scheduler", "--port", str(port)]), (0, worker), (1, worker)):
            command = f"ip netns exec {hosts[number]} unshare --pid --fork --kill-child --mount-proc".split()
            command += [sys.executable, "-m", "dask", *role, "--host", ADDRESSES[number], "--no-dashboard"]
            command += ["--dashboard-address", "127.0.0.1:0"]
            process = subprocess.Popen(command, env=variables)
            at_end.callback(process.wait)
            at_end.callback(process.kill)
        with Client(scheduler, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client


@contextmanager
def ours(workload: Workload, hosts: list[str], jit: bool) -> Iterator[Round]:
    with cluster_on(hosts, workload.folder, 8786 + jit) as client:
        one_round, is_checked = networks.training(workload, jit=jit), False

        def checked_round() -> list[float]:
            nonlocal is_checked
            losses = one_round()
            if not is_checked:  # in the first round, which is not timed
                assert len({locale.host for locale in lg.locales()}) == 2, "the locales are not on two hosts"
                assert list(client.run(_sharing_peers).values()) == [[0], [0]], "the hosts share memory"
            is_checked = True
            return losses

        yield checked_round


def run(name: str, folder: Path) -> None:
    if os.geteuid() or not all(map(shutil.which, ["ip", "tc", "unshare"])):
        print("  not run: it needs root, iproute2 and unshare")
        return
    network, rate = WORKLOADS[name]
    workload = Workload(network, folder)
    workload.prepare()
    with two_hosts(rate) as hosts:
        contenders = {
            "PyTorch DDP, 2 hosts": partial(torch_peers.ddp, workload, partial(move_to, hosts), bucket_cap_mb=2),
            "Trainer, 2 hosts": partial(ours, workload, hosts, False),
            "jitted Trainer, 2 hosts": partial(ours, workload, hosts, True),
        }
        ddp, trainer, jitted = race(contenders, rounds=ROUNDS, units=STEPS, tolerance=2e-3).values()
    report_ratio("speed-up of Trainer over DDP", ddp, trainer)
    report_ratio("speed-up of jitted Trainer over DDP", ddp, jitted)
