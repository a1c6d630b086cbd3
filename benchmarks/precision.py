"""Training steps in bfloat16 against those in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import locograd as lg
from benchmarks import networks
from benchmarks.harness import Contender, Round, race, report_ratio
from benchmarks.models import STEPS, Workload

NETWORKS = ("mlp", "gpt", "cnn")


@contextmanager
def _training(workload: Workload, precision: str | None) -> Iterator[Round]:
    with lg.local_cluster(2):
        yield networks.training(workload, precision=precision)


def run(name: str, folder: Path) -> None:
    for network in NETWORKS:
        (workload := Workload(network, folder / network)).folder.mkdir()
        workload.prepare()
        contenders: dict[str, Contender] = {
            f"{network}, {precision or 'float32'}": partial(_training, workload, precision)
            for precision in (None, "bfloat16")
        }
        single, half = race(contenders, rounds=networks.ROUNDS, units=STEPS, tolerance=1e-2).values()
        report_ratio("speed-up of bfloat16", single, half)
