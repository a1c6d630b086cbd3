"""Recover a diffusivity field from a few noisy snapshots of heat spreading through it, and plot it.

The model is a time-stepped stencil on a periodic grid that is chunked across the locales. Its adjoint is
not written anywhere: it is the gradient of `lg.scan`.
"""

import argparse
from pathlib import Path

import numpy as np

import locograd as lg
from locograd import optim


def simulate(diffusivity: lg.Tensor, start: lg.Tensor, steps: int) -> lg.Tensor:
    """Explicit steps of ``du/dt = div(k grad u)``, for each of the starting fields."""
    faces = {axis: (diffusivity + lg.roll(diffusivity, -1, axis)) / 2 for axis in (-2, -1)}

    def step(u: lg.Tensor, _: None) -> tuple[lg.Tensor, None]:
        fluxes = {axis: k * (lg.roll(u, -1, axis) - u) for axis, k in faces.items()}
        return u + sum(flux - lg.roll(flux, 1, axis) for axis, flux in fluxes.items()), None

    return lg.scan(step, start, length=steps)[0]


def experiment(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The true field, a fast blob and a slow one, and waves that probe it in four directions."""
    y, x = np.mgrid[:size, :size] / size
    blobs = [np.exp(-((x - a) ** 2 + (y - b) ** 2) / 0.02) for a, b in ((0.3, 0.35), (0.7, 0.65))]
    phases = 2 * np.pi * (size // 8) * np.stack([x, y, x + y, x - y])
    return 0.1 + 0.1 * blobs[0] - 0.06 * blobs[1], np.sin(phases)


def plot(path: Path, truth: np.ndarray, found: np.ndarray, losses: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, field, title in zip(maps, (truth, found), ("true diffusivity", "recovered"), strict=True):
        image = axes.imshow(field, vmin=truth.min(), vmax=truth.max())
        axes.set_title(title)
    figure.colorbar(image, ax=maps)
    curve.semilogy(losses)
    curve.set(title="loss", xlabel="evaluation")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--steps", type=int, default=20, help="time steps")
    parser.add_argument("--iterations", type=int, default=25, help="of L-BFGS")
    parser.add_argument("--locales", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("diffusivity.png"), help="default: %(default)s")
    options = parser.parse_args()

    truth, waves = experiment(options.size)
    with lg.local_cluster(options.locales):
        lg.random.seed(0)
        rows = {-2: -(-options.size // options.locales)}
        start = lg.tensor(waves, chunks=rows)
        clean = simulate(lg.tensor(truth, chunks=rows), start, options.steps)
        observed = (clean + lg.random.normal(0, 1e-3, clean.shape)).persist()

        field = lg.full(truth.shape, 0.1, chunks=rows, requires_grad=True)
        # Beyond 0.25 the explicit steps would be unstable.
        optimizer = optim.LBFGS([field], max_iter=options.iterations, bounds=(0.01, 0.24))
        losses = []

        def closure() -> lg.Tensor:
            optimizer.zero_grad()
            misfit = ((simulate(field, start, options.steps) - observed) ** 2).sum()
            loss = misfit + 0.3 * sum((lg.diff(field, axis=axis) ** 2).sum() for axis in (0, 1))
            loss.backward()
            losses.append(loss.item())
            return loss

        optimizer.step(closure)
        found = field.compute()

    print(f"evaluations: {len(losses)}")
    print(f"error, over that of the first guess: {np.linalg.norm(found - truth) / np.linalg.norm(0.1 - truth):.3f}")
    plot(options.plot, truth, found, losses)


if __name__ == "__main__":
    main()
