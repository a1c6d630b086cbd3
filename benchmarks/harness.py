"""Times contenders in turn, each in a process of its own, and reports medians and ratios."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import psutil

# Opens a contender. It gives a function that does one round and returns numbers to check against the others.
Round = Callable[[], list[float]]
Contender = Callable[[], AbstractContextManager[Round]]


@dataclass
class Timing:
    samples: list[float]  # milliseconds a unit of work, one a round

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def _serve(contender: Contender, line: Connection) -> None:
    with contender() as one_round:
        line.send(None)
        while line.recv():
            started = time.perf_counter()
            numbers = one_round()
            line.send((time.perf_counter() - started, numbers))


def _signal(processes: list[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


@contextmanager
def _started(contender: Contender) -> Iterator[Callable[[], tuple[float, list[float]]]]:
    context = multiprocessing.get_context("spawn")
    line, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(contender, far_end))
    process.start()
    far_end.close()
    family: list[psutil.Process] = []

    def timed_round() -> tuple[float, list[float]]:
        """A contender is suspended between its rounds, since even an idle cluster takes some of the cores."""
        _signal(family, psutil.Process.resume)
        time.sleep(0.3)  # for overdue heartbeats
        line.send(True)
        answer = line.recv()
        _signal(family, psutil.Process.suspend)
        return answer

    try:
        line.recv()
        family += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        _signal(family, psutil.Process.suspend)
        yield timed_round
    finally:
        _signal(family, psutil.Process.resume)
        if process.is_alive():
            line.send(False)
        process.join()


def first_round(contender: Contender) -> float:
    """The seconds that a fresh process takes for its first round."""
    with _started(contender) as timed_round:
        return timed_round()[0]


def race(contenders: dict[str, Contender], *, rounds: int, units: int, tolerance: float) -> dict[str, Timing]:
    """A first round warms each contender up, and its numbers must agree with the first contender's."""
    timings = {name: Timing([]) for name in contenders}
    with ExitStack() as stack:
        started = {name: stack.enter_context(_started(contender)) for name, contender in contenders.items()}
        expected = None
        for number in range(rounds + 1):
            for name, timed_round in started.items():
                seconds, numbers = timed_round()
                if number:
                    timings[name].samples.append(seconds * 1000 / units)
                elif numbers:
                    expected = expected or numbers
                    scale = np.abs(expected).max()
                    np.testing.assert_allclose(numbers, expected, rtol=0, atol=tolerance * scale, err_msg=name)
    for name, timing in timings.items():
        print(f"  {name:34}{timing.median:9.2f} ms  ({min(timing.samples):.2f} to {max(timing.samples):.2f})")
    return timings


def report_ratio(label: str, over: Timing, under: Timing) -> None:
    """The median of the rounds' ratios, so that a slow spell of the machine hits both sides."""
    ratios = [a / b for a, b in zip(over.samples, under.samples, strict=True)]
    print(f"  {label:42}{statistics.median(ratios):6.2f}  ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
