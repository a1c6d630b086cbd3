"""Long work shows how far it is. Work here is long because it waits for the test to have seen that."""

import io
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.config
import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream

import locograd as lg
from locograd import nn, optim
from locograd._base import progress


class Gate(lg.Op):
    """Holds up any chunk with a value of `first` or more until a file exists."""

    signature = "...->..."

    def __init__(self, path, first):
        self.path, self.first = str(path), first

    def forward(self, xp, x):
        while (x >= self.first).any() and not Path(self.path).exists():
            time.sleep(0.01)
        return x

    def backward(self, grad, out, x):
        return grad


@pytest.fixture
def shown(monkeypatch, tmp_path):
    """Runs `work`, opens its gate once `pattern` has been printed, and gives all that was."""
    for name, seconds in {"_DELAY": 0, "_TICK": 0.01, "_BETWEEN_LINES": 0.01}.items():
        monkeypatch.setattr(progress, name, seconds)

    def run(work, pattern, terminal=False):
        stream = io.StringIO()
        stream.isatty = lambda: terminal
        monkeypatch.setattr("sys.stderr", stream)

        def watch():
            deadline = time.monotonic() + 60
            while not (seen := re.search(pattern, stream.getvalue())) and time.monotonic() < deadline:
                time.sleep(0.01)
            (tmp_path / "open").touch()
            return seen

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            work(lambda x, first: Gate(tmp_path / "open", first)(x))
        assert watcher.result(), stream.getvalue()[-500:]
        return stream.getvalue()

    return run


def test_a_log_gets_plain_lines_that_count_chunks_within_tasks(shown, anywhere):
    text = shown(lambda gate: gate(lg.arange(40.0, chunks=1), 39).compute(), r"computing: 39 of 40 chunks")
    assert "\r" not in text and "computing: finished after" in text.splitlines()[-1]


def test_a_terminal_gets_a_bar_that_is_cleared(shown, tmp_path):
    def work(gate):
        gate(lg.arange(40.0, chunks=1), 39).to_zarr(tmp_path / "out.zarr")

    assert shown(work, r"\rsaving: +9\d%", terminal=True).endswith(" \r")


def test_a_resident_step_shows_progress(shown, client):
    def work(gate):
        w = lg.zeros((), requires_grad=True)
        ((gate(lg.arange(40.0, chunks=1), 39) - w) ** 2).sum().backward()
        optim.SGD([w], lr=0.1).step()

    shown(work, r"computing: (39|4\d) of 4\d chunks")


def test_a_scan_counts_its_steps(shown):
    def work(gate):
        lg.scan(lambda carry, _: (gate(carry, 150) + 1, None), lg.zeros(()), length=200)[0].compute()

    assert "computing" not in shown(work, r"scan: 1[0-5]\d of 200 steps").split("scan: finished")[0].split("scan", 1)[1]


def test_saving_a_weight_file_counts_its_values(shown, tmp_path, monkeypatch):
    monkeypatch.setattr("locograd._io.weights.slabs._BYTES_AT_ONCE", 1)
    state = {"a": lg.zeros(30), "b": lg.ones(10)}
    shown(lambda gate: lg.save({k: gate(v, 1) for k, v in state.items()}, tmp_path / "w.npz"), "30 of 40 values")


def trainer_and_loader(gate, **options):
    model = nn.Linear(1, 1)
    trainer = lg.Trainer(model, optim.SGD(model.parameters(), lr=0), lambda y, t: (y * gate(t, 6)).mean(), **options)
    return trainer, lg.DataLoader(np.ones((8, 1)), np.arange(8.0)[:, None], batch_size=1)


def test_a_fit_has_one_bar_that_stays(shown):
    def work(gate):
        trainer, loader = trainer_and_loader(gate)
        trainer.fit(loader, epochs=1)

    text = shown(work, r"training: .* [56]/8 .*loss", terminal=True)
    assert "8/8" in text.split("\r")[-1] and "\repoch 1: loss" in text and "computing" not in text


def test_lbfgs_counts_its_iterations(shown):
    def work(gate):
        w = lg.zeros((), requires_grad=True)

        def closure():
            w.grad = None
            (loss := gate(w, 1) ** 2 - 8 * w).backward()
            return loss

        optim.LBFGS([w], lr=0.6, max_iter=5).step(closure)

    shown(work, "L-BFGS: 1 of 5 iterations")


def test_evaluating_counts_batches(shown):
    shown(lambda gate: lg.Trainer.evaluate(*trainer_and_loader(gate)), "evaluating: 6 of 8 steps")


@pytest.mark.parametrize("off", ["setting", "argument"])
def test_progress_can_be_turned_off(off, shown, capsys):
    class Slow(lg.callbacks.Callback):
        def on_step_end(self, run):
            with progress.ProgressIndicator("computing", 1, "chunk"):
                time.sleep(0.05)

    trainer, loader = trainer_and_loader(lambda x, _: x, progress=off == "setting", callbacks=[Slow()])
    with dask.config.set({"locograd.progress": off != "setting"}):
        trainer.fit(loader, epochs=1)
    assert capsys.readouterr() == ("", "")


def test_the_dashboard_names_tasks_by_their_ops(client):
    with get_task_stream() as stream:
        lg.tanh(lg.random.normal(size=(8, 4), chunks=(2, 4))).sum().compute()
    names = {key_split(task["key"]) for task in stream.data}
    assert any("tanh" in name for name in names) and not any(re.search(r"\d", name) for name in names), names
