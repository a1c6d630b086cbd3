"""The tiny workload: the value and the gradient of a curve's misfit in its three parameters, as a SciPy fit asks.

Each call takes a NumPy array, and its results are read back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

CALLS, ROUNDS, GOAL = 300, 7, 2.0
TIMES = np.linspace(0, 4, 50)
OBSERVED = 2.5 * np.exp(-1.3 * TIMES) + 0.5 + 0.05 * np.random.default_rng(0).standard_normal(len(TIMES))


def misfit(xp: Any, times: Any, observed: Any, p: Any) -> Any:
    return ((p[0] * xp.exp(-p[1] * times) + p[2] - observed) ** 2).mean()


def _descent(value_and_grad: Callable[[Any], tuple[float, Any]]) -> Round:
    def one_round() -> list[float]:
        p = np.ones(3)
        for _ in range(CALLS):
            value, gradient = value_and_grad(p)
            p = p - 0.1 * gradient
        return [value, *p]

    return one_round


@contextmanager
def ours(locales: int, jit: bool) -> Iterator[Round]:
    def jitted(p: Any) -> tuple[float, Any]:
        value, gradient = both(p)
        return value.item(), gradient.compute()

    def plain(p: Any) -> tuple[float, Any]:
        value, gradient = lg.compute(*both(p))
        return value.item(), gradient

    with lg.local_cluster(locales) if locales else nullcontext():
        times, observed = lg.tensor(TIMES), lg.tensor(OBSERVED)
        both = lg.value_and_grad(lambda p: misfit(lg, times, observed, p))
        both = lg.jit(both) if jit else both
        yield _descent(jitted if jit else plain)


@contextmanager
def with_torch() -> Iterator[Round]:
    import torch

    torch.set_num_threads(1)
    times, observed = torch.tensor(TIMES), torch.tensor(OBSERVED)

    def value_and_grad(p: Any) -> tuple[float, Any]:
        leaf = torch.tensor(p, requires_grad=True)
        value = misfit(torch, times, observed, leaf)
        return value.item(), torch.autograd.grad(value, leaf)[0].numpy()

    yield _descent(value_and_grad)


def run(name: str, folder: Path) -> None:
    places = {"in process": 0, "2 locales": 2}
    contenders: dict[str, Contender] = {"PyTorch": with_torch}
    for place, locales in places.items():
        contenders |= {place: partial(ours, locales, False), f"{place}, jit": partial(ours, locales, True)}
    timings = race(contenders, rounds=ROUNDS, units=CALLS, tolerance=1e-9)
    for place in places:
        report_ratio(f"{place}: time of jit over PyTorch's", timings[f"{place}, jit"], timings["PyTorch"])
    print(f"  the goal is at most {GOAL:g}")
