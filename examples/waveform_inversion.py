"""Recover the speed of sound between two boreholes, in m/s, from the waves that cross the rock, and plot it.

The model is the acoustic wave equation, stepped by `lg.scan`, with the shots shared among the locales. Its adjoint is
the scan's gradient. Everything is in SI units and nothing is rescaled: L-BFGS finds the scales by itself.
"""

import argparse
from pathlib import Path

import numpy as np

import locograd as lg

SLOWEST, GUESS, FASTEST = 1700.0, 2000.0, 2400.0  # m/s
SPACING = 10.0  # m
STEP = 0.6 * SPACING / FASTEST  # s; the upper bound keeps every trial stable
FREQUENCY = 25.0  # Hz; low enough that the first guess is within half a cycle of the data
SPONGE = 6  # cells along each edge that absorb the waves


def simulate(velocity: lg.Tensor, sources: lg.Tensor) -> lg.Tensor:
    """The pressure along the right borehole, by time, shot and depth."""
    size = len(velocity)
    inward = np.minimum(np.arange(size), np.arange(size)[::-1])
    damping = 0.3 * np.maximum(1 - np.minimum.outer(inward, inward) / SPONGE, 0) ** 2
    times = np.arange(0, 2.4 / FREQUENCY + size * SPACING / GUESS, STEP)
    phase = (np.pi * (FREQUENCY * times - 1.2)) ** 2
    ricker, courant = (1 - 2 * phase) * np.exp(-phase), (velocity * STEP / SPACING) ** 2

    def step(fields: tuple[lg.Tensor, lg.Tensor], amplitude: lg.Tensor) -> tuple[tuple[lg.Tensor, ...], lg.Tensor]:
        before, now = fields
        laplacian = sum(lg.roll(now, shift, axis) for shift in (-1, 1) for axis in (-2, -1)) - 4 * now
        after = (2 * now - (1 - damping) * before + courant * laplacian + amplitude * sources) / (1 + damping)
        return (now, after), after[:, SPONGE:-SPONGE, -SPONGE - 1]

    return lg.scan(step, (lg.zeros_like(sources), lg.zeros_like(sources)), lg.tensor(ricker))[1]


def experiment(size: int, shots: int) -> tuple[np.ndarray, np.ndarray]:
    """The true velocity, a fast body above a slow one, and a source for each shot in the left borehole."""
    z, x = np.mgrid[:size, :size] / size
    fast, slow = (np.exp(-((x - 0.5) ** 2 + (z - depth) ** 2) / 0.012) for depth in (0.38, 0.62))
    sources = np.zeros((shots, size, size))
    sources[range(shots), np.linspace(SPONGE, size - SPONGE - 1, shots).astype(int), SPONGE] = 1
    return GUESS + 300 * fast - 250 * slow, sources


def plot(path: Path, truth: np.ndarray, found: np.ndarray, losses: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, field, title in zip(maps, (truth, found), ("true velocity", "recovered"), strict=True):
        image = axes.imshow(field, vmin=SLOWEST, vmax=FASTEST, extent=np.array([0, 1, 1, 0]) * len(truth) * SPACING)
        axes.set(title=title, xlabel="m")
    figure.colorbar(image, ax=maps, label="m/s")
    curve.semilogy(losses)
    curve.set(title="misfit", xlabel="evaluation")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=48, help="cells along each side")
    parser.add_argument("--shots", type=int, default=6)
    parser.add_argument("--iterations", type=int, default=15, help="of L-BFGS")
    parser.add_argument("--locales", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("waveform.png"), help="default: %(default)s")
    options = parser.parse_args()

    truth, positions = experiment(options.size, options.shots)
    with lg.local_cluster(options.locales):
        sources = lg.tensor(positions, chunks={0: -(-options.shots // options.locales)})
        observed = simulate(lg.tensor(truth), sources).persist()

        velocity = lg.full(truth.shape, GUESS, requires_grad=True)
        optimizer = lg.optim.LBFGS([velocity], max_iter=options.iterations, bounds=(SLOWEST, FASTEST))
        losses = []

        def closure() -> lg.Tensor:
            optimizer.zero_grad()
            loss = ((simulate(velocity, sources) - observed) ** 2).sum() * STEP / 2
            loss.backward()
            losses.append(loss.item())
            return loss

        optimizer.step(closure)
        found = velocity.compute()

    print(f"evaluations until {optimizer.stop_reason}: {len(losses)}")
    print(f"misfit, over that of the first guess: {min(losses) / losses[0]:.2g}")
    print(f"error, over that of the first guess: {np.linalg.norm(found - truth) / np.linalg.norm(GUESS - truth):.3f}")
    plot(options.plot, truth, found, losses)


if __name__ == "__main__":
    main()
