"""A stage: ops that run chunk by chunk on one grid, with no communication between them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from locograd._graph import Axis, Label, Node, Window
from locograd._plan.grid import Extent, Grid, View


class Use(NamedTuple):
    """A node as computed in a stage: `labels` has the label, if any, that follows each dimension of the grid."""

    node: Node
    grid: Grid
    labels: tuple[Label | None, ...]

    def dim_of(self, label: Label | None) -> int | None:
        return self.labels.index(label) if label is not None and label in self.labels else None

    @property
    def view(self) -> View:
        output = self.node.form.signature.output
        return tuple(Extent(n, self.dim_of(label)) for n, label in zip(self.node.shape, output, strict=True))

    def can_split(self, axis: Axis) -> bool:
        return (axis.label if isinstance(axis, Window) else axis) in self.node.form.lengths

    @property
    def gathers(self) -> bool:
        """Whether it needs some chunked axis of an input whole."""
        return any(
            source.spec.splits(i) and not self.can_split(axis)
            for source, axes in zip(self.node.inputs, self.node.form.signature.inputs, strict=True)
            for i, axis in enumerate(axes)
        )

    def view_of_input(self, position: int) -> View:
        form, source = self.node.form, self.node.inputs[position].spec
        view = []
        for i, (length, axis) in enumerate(zip(source.shape, form.signature.inputs[position], strict=True)):
            if not isinstance(axis, Window):
                view.append(Extent(length, self.dim_of(axis)))
            elif axis.label in self.labels or source.splits(i):
                view.append(Extent(length, self.dim_of(axis.label), axis, form.lengths[axis.label]))
            else:
                view.append(Extent(length))
        return tuple(view)


class Fetched(NamedTuple):
    """A value that a stage reads but does not compute: an input of the plan, or an export of an earlier stage."""

    node: Node
    view: View
    export: Use | None
    stage: "Stage | None" = None


@dataclass(eq=False)
class Stage:
    """Ops that run together on each point of `grid`, from `fetched` values to `exports`.

    Stages of one `phase` lie between the same reductions, so chunks can stream through them.
    """

    grid: Grid
    phase: int
    reduces: bool = False  # whether it ends in a reduction that later phases wait for
    operands: dict[Use, list[Use | Fetched]] = field(default_factory=dict)  # in running order
    fetched: dict[Fetched, None] = field(default_factory=dict)
    exports: list[Use] = field(default_factory=list)
    deferred: set[Use] = field(default_factory=set)  # partial results that no chunked work waits for, in a step
