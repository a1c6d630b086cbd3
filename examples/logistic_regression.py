"""Fit a logistic regression by L-BFGS, streaming the rows from zarr at each evaluation.

The script first writes synthetic data from known coefficients, a chunk at a time, so --rows may exceed memory.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np

import locograd as lg
from locograd import optim


def write_data(store: Path, truth: np.ndarray, rows: int, chunk: int) -> None:
    features = lg.random.normal(size=(rows, len(truth)), chunks=(chunk, -1))
    chance = 1 / (1 + lg.exp(-(features @ truth)))
    features.astype("float32").to_zarr(store, "features")
    (lg.random.uniform(size=rows, chunks=chunk) < chance).to_zarr(store, "labels")


def fit(x: lg.Tensor, y: lg.Tensor, penalty: float) -> tuple[lg.Tensor, lg.Tensor, int]:
    """The coefficients, the intercept, and the number of passes over the data."""
    w, b = lg.zeros(x.shape[1], requires_grad=True), lg.zeros((), requires_grad=True)
    optimizer = optim.LBFGS([w, b], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> lg.Tensor:
        optimizer.zero_grad()
        z = x @ w + b
        loss = (lg.logaddexp(0, z) - y * z).mean() + penalty / 2 * (w**2).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return w, b, optimizer.state[w]["func_evals"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--chunk", type=int, default=50_000, help="rows in a stored chunk")
    parser.add_argument("--penalty", type=float, default=1e-6, help="weight of the squared coefficients")
    parser.add_argument("--locales", type=int, default=2, help="workers to start; 0 runs in this process")
    arguments = parser.parse_args()

    lg.random.seed(0)
    truth = np.linspace(-1, 1, arguments.features)
    cluster = lg.local_cluster(arguments.locales) if arguments.locales else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, cluster:
        store = Path(folder) / "data.zarr"
        write_data(store, truth, arguments.rows, arguments.chunk)
        x, y = lg.from_zarr(store, "features"), lg.from_zarr(store, "labels")
        w, b, passes = fit(x, y, arguments.penalty)
        print(f"passes over the data: {passes}")
        print(f"accuracy: {((x @ w + b > 0) == y).mean():.3f}")
        print(f"largest error in a coefficient: {abs(w - truth).max():.3f}")


if __name__ == "__main__":
    main()
