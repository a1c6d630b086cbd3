"""Recover a turbulent flow from noisy images that clouds mostly hide, by 4D-Var, and plot it.

The model is the two-dimensional vorticity equation on a periodic square, solved by FFTs and stepped by `lg.scan`. Its
adjoint is the scan's gradient. The observations are a zarr array of (time, y, x) with NaN in its gaps. To adapt this,
change `tendency` for the physics, `initial_state` for the prior, and `misfit` for what the instrument sees.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import locograd as lg

VISCOSITY = 2e-3  # the side of the square is 2 pi, and the vorticity is about 1
INTERVAL = 0.5  # between two images
COURANT = 0.8  # the time step over the grid spacing; stable for speeds of up to about 1.5
NOISE = 0.2  # the standard deviation of an observation's error
EDDY = 3.0  # the wavenumber at which the prior's spectrum peaks


class Flow:
    """The pseudo-spectral model on a grid of `size` points a side. Its state is the `rfft2` of the vorticity."""

    def __init__(self, size: int) -> None:
        self.size, self.steps = size, int(np.ceil(INTERVAL * size / (2 * np.pi * COURANT)))
        ky, kx = np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size)
        k2 = kx**2 + ky**2
        kept = (k2 > 0) & (np.maximum(abs(kx), abs(ky)) < size / 3)  # products of these modes are not aliased
        inverse, dx, dy = kept / np.maximum(k2, 1), 1j * kx * kept, 1j * ky * kept
        self.kept, self.operators = lg.tensor(kept), lg.tensor(np.stack([dy * inverse, -dx * inverse, dx, dy]))
        self.half_decay = lg.tensor(np.exp(-VISCOSITY * k2 * INTERVAL / self.steps / 2))
        deviation = kept * np.sqrt(k2) / (1 + (k2 / EDDY**2) ** 2)
        self.deviation = lg.tensor(deviation / np.linalg.norm(np.fft.irfft2(deviation, (size, size))))

    def on_grid(self, state: lg.Tensor) -> lg.Tensor:
        return lg.fft.irfft2(state, (self.size, self.size))

    def initial_state(self, control: lg.Tensor) -> lg.Tensor:
        """White noise becomes a draw from the prior, so the background term is just the control's square."""
        return self.deviation * lg.fft.rfft2(control)

    def tendency(self, state: lg.Tensor) -> lg.Tensor:
        u, v, along_x, along_y = self.on_grid(self.operators * state)
        return -lg.fft.rfft2(u * along_x + v * along_y) * self.kept

    def advance(self, state: lg.Tensor) -> lg.Tensor:
        """From one image to the next, by fourth-order Runge-Kutta steps with the viscosity integrated exactly."""
        dt, decay = INTERVAL / self.steps, self.half_decay

        def step(w: lg.Tensor, _: lg.Tensor) -> tuple[lg.Tensor, tuple[()]]:
            a = self.tendency(w)
            b = self.tendency(decay * (w + dt / 2 * a))
            c = self.tendency(decay * w + dt / 2 * b)
            d = self.tendency(decay * (decay * w + dt * c))
            return decay * (decay * (w + dt / 6 * a) + dt / 3 * (b + c)) + dt / 6 * d, ()

        return lg.scan(step, state, lg.arange(self.steps))[0]

    def frames(self, control: lg.Tensor, count: int) -> lg.Tensor:
        """The vorticity at the time of each image. The first is one interval after the initial state."""

        def step(state: lg.Tensor, _: lg.Tensor) -> tuple[lg.Tensor, lg.Tensor]:
            state = self.advance(state)
            return state, self.on_grid(state)

        return lg.scan(step, self.initial_state(control), lg.arange(count))[1]


def misfit(frames: lg.Tensor, observed: lg.Tensor) -> lg.Tensor:
    """Each residual in units of its error. No gradient comes from a gap."""
    return lg.where(lg.isnan(observed), 0, (frames - observed) / NOISE)


def write_observations(store: Path, truth: lg.Tensor, flow: Flow, cloud_cover: float) -> None:
    clouds = flow.on_grid(flow.initial_state(lg.random.normal(size=truth.shape)))
    noisy = truth + lg.random.normal(0, NOISE, truth.shape)
    lg.where(clouds < lg.quantile(clouds, cloud_cover), np.nan, noisy).rechunk({0: 1}).to_zarr(store, "vorticity")


def plot(path: Path, fields: dict[str, np.ndarray], costs: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.3 * len(fields) + 4, 3.2), layout="constrained")
    *maps, curve = figure.subplots(1, len(fields) + 1)
    for axes, (title, field) in zip(maps, fields.items(), strict=True):
        image = axes.imshow(field, vmin=-3, vmax=3, cmap="RdBu_r", origin="lower")
        axes.set(title=title, facecolor="0.6", xticks=[], yticks=[])
    figure.colorbar(image, ax=maps, label="vorticity")
    curve.semilogy(costs)
    curve.set(title="cost", xlabel="evaluation")
    figure.savefig(path, dpi=120)


def assimilate(flow: Flow, observed: lg.Tensor, iterations: int) -> tuple[lg.Tensor, list[float]]:
    """The most probable vorticity at the time of each image, and the cost at each evaluation."""
    control = lg.zeros((flow.size, flow.size), requires_grad=True)
    optimizer = lg.optim.LBFGS([control], max_iter=iterations, line_search_fn="strong_wolfe")
    costs = []

    def closure() -> lg.Tensor:
        optimizer.zero_grad()
        cost = ((control**2).sum() + (misfit(flow.frames(control, len(observed)), observed) ** 2).sum()) / 2
        cost.backward()
        costs.append(cost.item())
        return cost

    optimizer.step(closure)
    return flow.frames(control.detach(), len(observed)).persist(), costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help='a zarr store with the array "vorticity"; by default one is made up')
    parser.add_argument("--size", type=int, default=48, help="points along each side of the made-up images")
    parser.add_argument("--images", type=int, default=8, help="how many to make up")
    parser.add_argument("--cloud-cover", type=float, default=0.8, help="the share of them to hide")
    parser.add_argument("--iterations", type=int, default=40, help="of L-BFGS")
    parser.add_argument("--locales", type=int, default=0, help="0 computes in this process")
    parser.add_argument("--plot", type=Path, default=Path("4dvar.png"), help="default: %(default)s")
    options = parser.parse_args()

    lg.random.seed(0)
    cluster = lg.local_cluster(options.locales) if options.locales else nullcontext()
    with cluster, tempfile.TemporaryDirectory() as folder:
        store, truth = options.data or Path(folder, "observations.zarr"), None
        if options.data is None:
            flow = Flow(options.size)
            truth = flow.frames(lg.random.normal(size=(options.size, options.size)), options.images).persist()
            write_observations(store, truth, flow, options.cloud_cover)

        observed = lg.from_zarr(store, "vorticity")
        analysis, costs = assimilate(Flow(observed.shape[-1]), observed, options.iterations)

        gaps = lg.isnan(observed)
        print(f"evaluations: {len(costs)}")
        print(f"residual, over the noise: {lg.sqrt((misfit(analysis, observed) ** 2).sum() / (~gaps).sum()):.3f}")
        fields = {"last image": observed[-1].compute(), "analysis": analysis[-1].compute()}
        if truth is not None:
            print(f"error in the gaps, over the signal: {(analysis - truth)[gaps].std() / truth[gaps].std():.3f}")
            fields["truth"] = truth[-1].compute()
    plot(options.plot, fields, costs)


if __name__ == "__main__":
    main()
