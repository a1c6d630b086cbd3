"""Draw the manual's pictures from locograd's own output: run `python docs/pictures/draw.py`.

All have a transparent background and mid-tone ink, so that they can be read on light and dark pages.
"""

import re
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import locograd as lg
from locograd import nn, optim

FOLDER = Path(__file__).parent
INK = "#7d8590"
ARROW = {"arrowstyle": "->", "color": INK}
STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    "font.size": 11,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, which keeps the files small
    "svg.hashsalt": "locograd",  # the same ids at each run
}


def save(figure: Figure, name: str) -> None:
    figure.savefig(FOLDER / f"{name}.svg", transparent=True, bbox_inches="tight", metadata={"Date": None})


def chunk_colours(tensor: lg.Tensor) -> list[str]:
    """The colour of each chunk's locale, as a notebook shows it."""
    (svg,) = re.findall("<svg.*</svg>", tensor._repr_html_())
    return [box.attrib["fill"] for box in ElementTree.fromstring(svg).iter("rect")]


def draw_chunks(points: lg.Tensor, w: lg.Tensor) -> None:
    figure, axes = pyplot.subplots(figsize=(7, 2.4))
    colours = chunk_colours(points)
    stop = 0
    for row, (size, colour) in enumerate(zip(points.chunks[0], colours, strict=True)):
        start, stop = stop, stop + size
        axes.add_patch(Rectangle((0, row), 2, 0.88, color=colour, linewidth=0))
        axes.text(1, row + 0.48, f"rows {start}:{stop}", color="black", size=9, ha="center", va="center")
    for locale, colour in zip(lg.locales(), dict.fromkeys(colours), strict=True):
        top, count = colours.index(colour), colours.count(colour)
        axes.add_patch(Rectangle((3, top), 3.6, count - 0.12, edgecolor=colour, fill=False, linewidth=2))
        axes.text(3.2, top + 1, f"locale {locale.name}", weight="bold", va="center")
        axes.text(3.2, top + 2.5, f"{count} chunks of points\nand a copy of w {w.shape}", va="center")
        axes.annotate("", (2.95, top + count / 2), (2.05, top + count / 2), arrowprops=ARROW)
    axes.text(1, -0.4, f"points {points.shape}", weight="bold", ha="center")
    axes.set(xlim=(-0.05, 6.7), ylim=(len(colours), -1))
    axes.axis("off")
    save(figure, "chunks")


def draw_plan(*tensors: lg.Tensor) -> None:
    plan = lg.explain(*tensors)
    figure, axes = pyplot.subplots(figsize=(7, 0.5 + 0.6 * len(plan.stages)))
    axes.text(0, -0.3, f"{plan.locales} locales, between which {plan.bytes_moved} bytes move. Each block is a chunk.")
    for row, stage in enumerate(plan.stages):
        axes.add_patch(Rectangle((0, row), 10, 0.85, edgecolor=INK, fill=False))
        axes.text(0.15, row + 0.45, f"stage {row + 1}", weight="bold", va="center")
        for chunk in range(stage.chunks):
            axes.add_patch(Rectangle((1.6 + 0.3 * chunk, row + 0.22), 0.24, 0.4, color=INK, linewidth=0))
        axes.text(4.2, row + 0.45, textwrap.fill(", ".join(stage.ops) or "collect", 42), size=9, va="center")
    axes.set(xlim=(-0.05, 10.05), ylim=(len(plan.stages), -0.7))
    axes.axis("off")
    save(figure, "plan")


def draw_loss(points: lg.Tensor) -> None:
    """The curves of the tutorial's classifier."""
    labels = (points[:, 0] * points[:, 1] > 0).astype("int64")
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, metrics=[lg.metrics.Accuracy()])
    training = lg.DataLoader(points[:7000], labels[:7000], batch_size=250, shuffle=True)
    validation = lg.DataLoader(points[7000:], labels[7000:], batch_size=250)
    figure = trainer.fit(training, epochs=4, validation=validation).plot()
    figure.set_size_inches(9, 2.6)
    save(figure, "loss")


def draw_graph() -> None:
    w = lg.ones((4, 2), requires_grad=True)
    loss = lg.tanh(lg.ones((8, 4), chunks=(2, 4)) @ w).sum()
    (FOLDER / "graph.svg").write_text(lg.visualize(loss).svg.replace("currentColor", INK))


def main() -> None:
    pyplot.rcParams.update(STYLE)
    draw_graph()
    with lg.local_cluster(2):
        lg.random.seed(0)
        points = lg.random.normal(size=(8000, 2), chunks={0: 1000}).persist()
        w = lg.ones(2, requires_grad=True)
        loss = ((points @ w) ** 2).mean()
        loss.backward()
        draw_chunks(points, w)
        draw_plan(loss, w.grad)
        draw_loss(points)


if __name__ == "__main__":
    main()
