"""Counts the evaluations that bounded L-BFGS and SciPy's L-BFGS-B need, on the same functions, with ten pairs each."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

import locograd as lg

_LEFT = 1e-6  # of the distance from the first loss to the least, when a problem counts as solved
_MOST = 5000


class Problem(NamedTuple):
    function: Callable[[np.ndarray], tuple[float, np.ndarray]]  # gives the loss and its gradient
    start: np.ndarray
    low: Any
    high: Any


def _quadratic(matrix: Any, load: np.ndarray) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    return lambda x: (x @ (matrix @ x) / 2 - load @ x, matrix @ x - load)


def _stiffness(faces: np.ndarray) -> Any:
    """The matrix of ``-(k u')'`` with both ends fixed at zero."""
    return scipy.sparse.diags([-faces[1:-1], faces[:-1] + faces[1:], -faces[1:-1]], [-1, 0, 1])


def torsion(n: int = 32) -> Problem:
    """Elastic-plastic torsion, from MINPACK-2."""
    line, h = _stiffness(np.ones(n + 1)), 1 / (n + 1)
    edge = h * np.minimum(np.arange(1, n + 1), np.arange(n, 0, -1))
    distance = np.minimum.outer(edge, edge).ravel()
    function = _quadratic(scipy.sparse.kronsum(line, line), np.full(n * n, 5 * h * h))
    return Problem(function, distance, -distance, distance)


def bearing(n: int = 32) -> Problem:
    """The pressure in a journal bearing, from MINPACK-2."""
    dx, dy = 2 * np.pi / (n + 1), 20 / (n + 1)
    nodes, faces = dx * np.arange(1, n + 1), dx * (np.arange(n + 1) + 0.5)
    around = scipy.sparse.kron(_stiffness((1 + 0.1 * np.cos(faces)) ** 3), scipy.sparse.eye(n))
    along = scipy.sparse.kron(scipy.sparse.diags((1 + 0.1 * np.cos(nodes)) ** 3), _stiffness(np.ones(n + 1)))
    sines = np.repeat(np.sin(nodes), n)
    function = _quadratic((dy / dx * around + dx / dy * along).tocsr(), 0.1 * dx * dy * sines)
    return Problem(function, np.maximum(sines, 0), 0, np.inf)


def rosenbrock(n: int = 25) -> Problem:
    """The extended Rosenbrock function of L-BFGS-B's own driver."""

    def function(x: np.ndarray) -> tuple[float, np.ndarray]:
        gaps = x[1:] - x[:-1] ** 2
        gradient = np.r_[2 * (x[0] - 1), 8 * gaps] - np.r_[16 * x[:-1] * gaps, 0]
        return (x[0] - 1) ** 2 + 4 * gaps @ gaps, gradient

    return Problem(function, np.full(n, 3.0), np.where(np.arange(n) % 2, -100.0, 1.0), 100)


def least_squares(n: int = 60, seed: int = 0) -> Problem:
    """Non-negative least squares, with columns whose units span a factor of 100."""
    random = np.random.default_rng(seed)
    a, b = random.standard_normal((2 * n, n)) * np.geomspace(1e2, 1e4, n), random.standard_normal(2 * n)
    return Problem(lambda x: (((a @ x - b) ** 2).sum() / 2, a.T @ (a @ x - b)), np.zeros(n), 0, np.inf)


def tomography(n: int = 16, seed: int = 0) -> Problem:
    """Velocities in m/s from travel times in seconds, between two boreholes a kilometre apart."""
    random, along = np.random.default_rng(seed), (np.arange(8 * n) + 0.5) / (8 * n)
    lengths = np.zeros((2 * n * n, n, n))
    for ray, (left, right) in zip(lengths, random.uniform(size=(len(lengths), 2)), strict=True):
        cells = (n * (left + (right - left) * along)).astype(int), (n * along).astype(int)
        np.add.at(ray, cells, 1000 * np.hypot(1, right - left) / len(along))
    lengths = lengths.reshape(len(lengths), -1)
    z, x = np.mgrid[:n, :n] / n
    truth = np.clip(1200 + 2500 * z + 900 * np.exp(-((x - 0.5) ** 2 + (z - 0.4) ** 2) / 0.02), 1500, 3200)
    times = lengths @ (1 / truth.ravel()) + random.normal(0, 1e-3, len(lengths))

    def function(v: np.ndarray) -> tuple[float, np.ndarray]:
        misfit = lengths @ (1 / v) - times
        return misfit @ misfit / 2, -(lengths.T @ misfit) / v**2

    return Problem(function, np.full(n * n, 2000.0), 1500, 3200)


PROBLEMS = [torsion, bearing, rosenbrock, least_squares, tomography]


def scipy_losses(problem: Problem, pairs: int = 10) -> list[float]:
    """The loss at each evaluation, until there is no more progress."""
    losses = []

    def function(x: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = problem.function(x)
        losses.append(loss)
        return loss, gradient

    box = scipy.optimize.Bounds(problem.low, problem.high)
    options = {"ftol": 0, "gtol": 0, "maxcor": pairs, "maxfun": _MOST}
    scipy.optimize.minimize(function, problem.start, jac=True, method="L-BFGS-B", bounds=box, options=options)
    return losses


def our_losses(problem: Problem, target: float, pairs: int = 10) -> list[float]:
    """The loss at each evaluation, until one is at most `target`."""
    x, losses = lg.tensor(problem.start, requires_grad=True), []
    options = {"tolerance_grad": 0, "tolerance_change": 0, "history_size": pairs, "max_iter": _MOST}

    def closure() -> float:
        loss, gradient = problem.function(x.detach().compute())
        losses.append(loss)
        if loss <= target:
            raise StopIteration
        x.grad = lg.tensor(gradient)
        return loss

    with suppress(StopIteration):
        lg.optim.LBFGS([x], bounds=(problem.low, problem.high), **options).step(closure)
    return losses


def evaluations(problem: Problem, pairs: int = 10) -> tuple[float, int]:
    """Ours, which are infinite if it stops short, and SciPy's."""
    theirs = np.array(scipy_losses(problem, pairs))
    target = np.nanmin(theirs) + _LEFT * (theirs[0] - np.nanmin(theirs))
    ours = our_losses(problem, target, pairs)
    return len(ours) if ours[-1] <= target else np.inf, int(np.argmax(theirs <= target)) + 1


def run(name: str, folder: Path) -> None:
    for make in PROBLEMS:
        ours, theirs = evaluations(make())
        print(f"  {f'{make.__name__}: {ours} evaluations, SciPy {theirs}':50}{ours / theirs:6.2f}", flush=True)
