"""Fill the gaps of a matrix by fitting a product of two thin factors to the values that are there.

The script writes a noisy matrix of low rank to zarr, with NaN for its gaps. The left factor is chunked like the
matrix's rows, so it and its share of the optimizer's history stay on the locales.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import locograd as lg
from locograd import optim

NOISE = 0.1


def factorised(observed: lg.Tensor, rank: int, iterations: int) -> lg.Tensor:
    rows, columns = observed.shape
    left = lg.random.normal(0, 0.1, (rows, rank), chunks=(observed.chunks[0], -1)).requires_grad_()
    right = lg.random.normal(0, 0.1, (rank, columns)).requires_grad_()
    optimizer = optim.LBFGS([left, right], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> lg.Tensor:
        optimizer.zero_grad()
        # What nansum leaves out sends no gradient back, so the gaps need no mask.
        loss = lg.nansum((left @ right - observed) ** 2) + NOISE**2 * ((left**2).sum() + (right**2).sum())
        loss.backward()
        return loss

    optimizer.step(closure)
    return (left @ right).detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--columns", type=int, default=500)
    parser.add_argument("--rank", type=int, default=5)
    parser.add_argument("--missing", type=float, default=0.7, help="share of the values that are gaps")
    parser.add_argument("--chunk", type=int, default=1000, help="rows in a stored chunk")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--locales", type=int, default=2, help="workers to start; 0 runs in this process")
    arguments = parser.parse_args()

    lg.random.seed(0)
    shape, chunks, rank = (arguments.rows, arguments.columns), (arguments.chunk, -1), arguments.rank
    cluster = lg.local_cluster(arguments.locales) if arguments.locales else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, cluster:
        truth = lg.random.normal(size=(shape[0], rank), chunks=chunks) @ lg.random.normal(size=(rank, shape[1]))
        gaps = lg.random.uniform(size=shape, chunks=chunks) < arguments.missing
        store = Path(folder) / "matrix.zarr"
        lg.where(gaps, float("nan"), truth + lg.random.normal(0, NOISE, shape, chunks=chunks)).to_zarr(store)

        observed = lg.from_zarr(store)
        filled = factorised(observed, rank, arguments.iterations)
        print(f"spread of the values: {truth.std():.3f}")
        print(f"error where observed: {lg.nanmean((filled - observed) ** 2) ** 0.5:.3f}")
        print(f"error in the gaps: {lg.nanmean(lg.where(gaps, filled - truth, float('nan')) ** 2) ** 0.5:.3f}")


if __name__ == "__main__":
    main()
