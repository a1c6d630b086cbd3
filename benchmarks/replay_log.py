"""What a training step pays so that it can be replayed: the log, its checksums, and the replicas beside it."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask

import locograd as lg
from benchmarks.models import Workload
from benchmarks.networks import training
from locograd._base.settings import seconds
from locograd._ops import storage
from locograd._ops.checksums import note_read
from locograd._runtime.client.session import current_session
from locograd._runtime.recovery.recorder import Recorder

ROUNDS = 5


def checksum_seconds() -> float:
    """On a worker: the time that it has spent on the checksums of reads since the last call."""
    before, spent = getattr(storage.note_read, "spent", []), list[float]()

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        values = note_read(*arguments)
        spent.append(time.perf_counter() - began)
        return values

    timed.spent, storage.note_read = spent, timed
    return sum(before)


def run(name: str, folder: Path) -> None:
    """Whole steps vary by more than either cost, so the costs themselves are timed, and set against the steps."""
    spent: dict[str, list[float]] = {"record": [], "_cover": []}

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            began = time.perf_counter()
            method(*arguments)
            spent[method.__name__].append(time.perf_counter() - began)

        return call

    originals, every = {method: getattr(Recorder, method) for method in spent}, seconds("spare-every")
    try:
        for method, original in originals.items():
            setattr(Recorder, method, timed(original))
        with lg.local_cluster(2):
            for network in ("mlp", "gpt"):
                (folder / network).mkdir()
                (workload := Workload(network, folder / network)).prepare()
                loop = training(workload, plain=True)
                loop()
                spent["record"].clear()
                (client := current_session().client).run(checksum_seconds)
                began = time.perf_counter()
                for _ in range(ROUNDS // 2):
                    loop()
                logging = sum(spent["record"]) / (elapsed := time.perf_counter() - began)
                checking = max(client.run(checksum_seconds).values()) / elapsed
                step = elapsed / len(spent["record"])
                spent["_cover"].clear()
                with dask.config.set({"locograd.spare-every": "0s"}):
                    while len(spent["_cover"]) < ROUNDS:
                        loop()
                copying = statistics.median(spent["_cover"])
                print(
                    f"  {network}: a step takes {1000 * step:.1f} ms; its log {logging:.2%} of that, "
                    f"and a worker's checksums {checking:.2%}. "
                    f"A replica takes {1000 * copying:.0f} ms beside them: "
                    f"at most {copying / every:.2%} of {every:g} s"
                )
    finally:
        for method, original in originals.items():
            setattr(Recorder, method, original)
