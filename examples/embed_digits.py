"""Lay out scikit-learn's handwritten digits with UMAP, plot them, and classify them by their neighbours."""

import argparse
import contextlib

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import locograd as lg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--locales", type=int, default=2, help="workers to start; 0 runs in this process")
    parser.add_argument("--plot", default="digits.png")
    arguments = parser.parse_args()

    pixels, labels = load_digits(return_X_y=True)
    with lg.local_cluster(arguments.locales) if arguments.locales else contextlib.nullcontext():
        x = lg.tensor(pixels, chunks=(500, -1))
        classifier = lg.learn.KNeighborsClassifier(5).fit(x[::2], labels[::2])
        print(f"held-out accuracy: {(classifier.predict(x[1::2]) == labels[1::2]).mean():.4f}")
        layout = lg.learn.umap(x, steps=arguments.steps).compute()
    print(f"trustworthiness: {trustworthiness(pixels, layout):.4f}")

    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    points = axes.scatter(*layout.T, c=labels, cmap="tab10", s=6, vmin=-0.5, vmax=9.5)
    axes.set(title="UMAP of handwritten digits", xticks=[], yticks=[])
    figure.colorbar(points, ticks=range(10), label="digit")
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
