"""A late step costs the client, the scheduler and the workers what an early one does."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._runtime.client.session import session_of
from locograd._runtime.recovery.recorder import recorder_of
from tests.support import eventually, image_loader, leftovers, plain_step, write_images


@pytest.mark.timeout(300)
@pytest.mark.parametrize("epochs", [8, pytest.param(40, marks=pytest.mark.large)])
@pytest.mark.slow
def test_memory_stays_flat_over_many_steps_that_keep_every_loss(epochs, tmp_path):
    """In a process of its own: the heap that other tests leave behind swells and shrinks by megabytes."""
    write_images(tmp_path, rows=1000, chunk=250)
    command = [sys.executable, "-m", "tests.runtime.test_long_runs", str(tmp_path), str(epochs)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [str(50 * epochs)]


def train_and_check(client, store, epochs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer, loader, losses = optim.Adam(model.parameters()), image_loader(store, 20, shuffle=True), []
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]

    def after(epochs):
        losses.extend(plain_step(model, optimizer, *batch) for _ in range(epochs) for batch in loader)
        recorder_of(session_of(client)).replicate()  # the log grows from one replica to the next
        gc.collect()
        return np.array([process.memory_info().rss for process in processes]), len(gc.get_objects())

    (early, objects_early), (late, objects_late) = after(epochs // 4), after(epochs * 3 // 4)
    assert losses[-1].item() < losses[0].item()
    # One leaked generation of the state a step would be 23 MB an epoch. This process is the client and the scheduler.
    assert (late - early).max() < 10 << 20, late - early
    assert objects_late - objects_early < 4 * (len(losses) * 3 // 4)  # a kept loss is a tensor and its node
    assert not client.cluster.scheduler.tasks
    # The replica before the last is released within half a second.
    eventually(lambda: sum(held for held, _, _ in client.run(leftovers).values()) <= 4 * 15)
    return len(losses)


if __name__ == "__main__":
    with lg.local_cluster(2) as own:
        print(train_and_check(own, sys.argv[1], int(sys.argv[2])))
