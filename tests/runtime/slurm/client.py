"""Runs in namespaces of its own: starts SLURM on one node, trains on `cluster/slurm.py`, and reports what it saw."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from distributed import Client

import locograd as lg
from cluster.slurm import slurm_cluster
from locograd import nn, optim
from tests.support import eventually

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MinJobAge=3600
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def start_slurm(folder):
    """Its daemons listen on every interface, of which this namespace has only loopback. They end with this process."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "127.0.0.2", "dev", "lo"], check=True)  # or getaddrinfo finds no IPv4
    subprocess.run(["hostname", "localhost"], check=True)
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 needs systemd; neither is used
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o400)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    subprocess.run(["munged", "--force", f"--socket={folder}/munge.socket", *files], check=True)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"])
    eventually(lambda: "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout, seconds=60)


def train(goes_on):
    """A plain loop, which knows nothing of workers that come and go."""
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64)).astype("float64")
    optimizer, losses = optim.SGD(model.parameters(), lr=0.05, momentum=0.5), []
    while goes_on(len(losses)):
        x = lg.random.normal(size=(64, 64), chunks=(16, 64)).astype("float64")
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), x)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(folder, options):
    start_slurm(folder)
    os.chdir(folder)
    site = {"cores": 2, "processes": 2, "memory": "2GiB", "interface": "lo", "poll_seconds": 2}
    with slurm_cluster(1, **site, **options) as cluster, Client(cluster) as client:
        client.wait_for_workers(2, timeout=120)
        first = {locale.address for locale in lg.locales()}
        on_later_workers = []

        def goes_on(steps):
            time.sleep(0.2)
            if steps and first.isdisjoint(locale.address for locale in lg.locales()):
                on_later_workers.append(steps)
            return len(on_later_workers) < 10

        losses = train(goes_on)
        ended = subprocess.check_output(["squeue", "--states=all", "--noheader", "--format=%T", "--sort=i"], text=True)
    eventually(lambda: not subprocess.check_output(["squeue", "--noheader"]), seconds=60)
    expected = train(lambda steps: steps < len(losses))
    report = {"first": sorted(first), "jobs": ended.split(), "steps before": on_later_workers[0]}
    report["deviation"] = float(np.abs(np.divide(losses, expected) - 1).max())
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
