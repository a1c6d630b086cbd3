"""Builds the stages: roots that share work, and do not wait for each other, form one with all their producers."""

from collections.abc import Sequence

from locograd._base.chunks import Edges, edges_of, even_sizes
from locograd._graph import Node, in_recorded_order, topological
from locograd._kernels.fusion.fused_op import DEAREST_REPEAT
from locograd._plan.key import PlanKey
from locograd._plan.partition.merge import merge_groups
from locograd._plan.partition.producer_fusion import ProducerFusion
from locograd._plan.partition.stage import Fetched, Stage, Use

_SMALLEST_SPREAD = 1 << 15  # elements; below this a message costs more than the work it shares
_MOST_SOURCES = 2  # stored arrays that may be read in place of writing and reading one


def partition(outputs: Sequence[Node], key: PlanKey, frugal: bool) -> list[Stage]:
    """The stages, each after those it fetches from. If `frugal`, each reader of a large source makes its own."""
    order = in_recorded_order(outputs)
    fusion = ProducerFusion(order, outputs, _spread_splits(order, outputs, key), key.repeated)
    groups = merge_groups(fusion.waits_for, fusion.shared_work(), early=key.repeated)
    builder = _Builder(fusion, key, [node for node in order if node.payload is not None], frugal)
    stages = [builder.stage(group) for group in groups]
    stages = topological(stages, lambda stage: [item.stage for item in stage.fetched if item.stage])
    if key.repeated:
        _mark_deferred(stages)
    return stages


def _mark_deferred(stages: Sequence[Stage]) -> None:
    """A weight's gradient can wait, unlike BatchNorm's sums. No chunked stage depends on such a result."""
    awaited: set[tuple[Stage | None, Use | None]] = set()
    for stage in reversed(stages):
        idle = {use for use in stage.exports if (stage, use) not in awaited}
        values: list[Use | Fetched] = [*stage.operands, *stage.fetched]
        if is_chunked := any(value.node.spec.is_chunked for value in values):
            stage.deferred = {use for use in idle if use.node.form.is_partial}
        if is_chunked or len(idle) < len(stage.exports):
            awaited.update((item.stage, item.export) for item in stage.fetched)


def _spread_splits(order: Sequence[Node], outputs: Sequence[Node], key: PlanKey) -> dict[Node, Edges]:
    """Shards the large, replicated results of a training step by rows, as ZeRO does.

    Each locale then sums only its slice of a gradient and updates only its slice of the state.
    """
    count = len(key.machine.names)
    if not key.repeated or count == 1:
        return {}
    from_chunked: set[Node] = set()
    for node in order:
        if node.spec.is_chunked or any(source in from_chunked for source in node.inputs):
            from_chunked.add(node)
    return {
        node: edges_of(even_sizes(node.shape[0], count))
        for node in outputs
        if node in from_chunked
        and node.inputs[0].op.elementwise
        and not (node.spec.is_chunked or node.spec.locales)
        and node.spec.size >= _SMALLEST_SPREAD
        and node.shape[0] > 1
    }


def _is_cheap_to_repeat(use: Use, maker: Stage) -> bool:
    """Whether a fused kernel can make `use` from arrays that are stored anyway, for less than `maker` can store it."""
    cost, sources, pending = 0, set(), [use]
    while pending:
        step = pending.pop()
        cost += step.node.op.fusion.cost
        if step.node.op.fusion.role != "map" or step in maker.exports or cost > DEAREST_REPEAT:
            return False
        for operand in maker.operands[step]:
            if operand.node.spec.size < use.node.spec.size:
                continue
            is_stored = not (operand.node.op.fusion.role or operand.node.op.cheap) or operand in maker.exports
            if isinstance(operand, Use) and not is_stored:
                pending.append(operand)
            else:
                sources.add(operand.node)
    return len(sources) <= _MOST_SOURCES and all(source.spec.nbytes <= use.node.spec.nbytes for source in sources)


class _Builder:
    """Makes stages in order. What a later phase needs is kept while the budget lasts, and else recomputed."""

    def __init__(self, fusion: ProducerFusion, key: PlanKey, inputs: Sequence[Node], frugal: bool) -> None:
        machine, self._is_fused = key.machine, key.repeated
        self._fusion, self._locales = fusion, len(machine.names)
        held = sum(node.spec.nbytes for node in inputs if node.spec.is_chunked) // self._locales
        self._free_bytes = max(machine.budget - held, machine.budget // 4) // 2  # on each locale
        self._frugal = frugal
        self._small = machine.budget // 4
        self._made_in: dict[Use, Stage] = {}
        self._recomputed: dict[tuple[Use, int, object], Stage] = {}
        self._kept: set[Use] = set()
        self._repeated: set[tuple[Use, Stage]] = set()
        self._unfilled: list[Stage] = []

    def stage(self, group: list[int]) -> Stage:
        roots = [self._fusion.roots[number] for number in group]
        awaited = [self._fusion.roots[other] for number in group for other in self._fusion.waits_for[number]]
        collected = {root for number in group for root in self._fusion.collects[number]}
        for root in collected:
            self._made_in[root].reduces |= not self._is_large(root.node)
        phase = max(
            (self._made_in[root].phase + (root in collected or self._is_barrier(root)) for root in awaited), default=0
        )
        stage = Stage(roots[0].grid, phase, any(map(self._is_barrier, roots)), exports=roots)
        self._unfilled.append(stage)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        own = (use for use in stage.operands if not (use.node.op.cheap or (use, stage) in self._repeated))
        self._made_in.update(dict.fromkeys((*own, *roots), stage))
        return stage

    def _is_barrier(self, root: Use) -> bool:
        """Whether others wait for all of `root`. A large result is instead finished and used a chunk at a time."""
        return root.node.form.is_partial and not self._is_large(root.node)

    def _fill(self, stage: Stage) -> None:
        operands: dict[Use, list[Use | Fetched]] = {}
        pending = list(stage.exports)
        while pending:
            use = pending.pop()
            if use not in operands:
                operands[use] = [self._source(operand, use, stage) for operand in self._fusion.operands[use]]
                pending += [operand for operand in operands[use] if isinstance(operand, Use)]
        for use in sorted(operands, key=lambda use: use.node.serial):
            stage.operands[use] = operands[use]
            stage.fetched.update({operand: None for operand in operands[use] if isinstance(operand, Fetched)})

    def _source(self, operand: Use | Fetched, reader: Use, stage: Stage) -> Use | Fetched:
        phase = stage.phase
        if isinstance(operand, Use):
            repeats = operand.node.op.cheap or (self._frugal and self._is_large(operand.node))
            maker = None if repeats else self._made_in.get(operand)
            if maker and self._is_fused and reader.node.op.fusion.role and _is_cheap_to_repeat(operand, maker):
                self._repeated.add((operand, stage))
                return operand
            if maker is None or not self._lasts(operand, maker, phase):
                return operand
            return self._from(maker, Fetched(operand.node, operand.view, operand))
        if (root := operand.export) is None:
            return operand
        maker = self._made_in[root]
        if (
            self._frugal
            and self._is_large(root.node)
            and not any(self._is_large(f.node) for f in maker.fetched if f.stage)
        ):
            maker = self._recompute(root, phase, (stage, operand.view))
        elif not self._is_barrier(root) and not self._lasts(root, maker, phase):
            maker = self._recompute(root, phase)
        return self._from(maker, operand)

    def _recompute(self, root: Use, phase: int, reader: object = None) -> Stage:
        if (root, phase, reader) not in self._recomputed:
            self._recomputed[root, phase, reader] = Stage(root.grid, phase, exports=[root])
            self._unfilled.append(self._recomputed[root, phase, reader])
        return self._recomputed[root, phase, reader]

    def _is_large(self, node: Node) -> bool:
        return node.spec.nbytes > self._small

    @staticmethod
    def _from(maker: Stage, fetched: Fetched) -> Fetched:
        if fetched.export and fetched.export not in maker.exports:
            maker.exports.append(fetched.export)
        return fetched._replace(stage=maker)

    def _lasts(self, use: Use, maker: Stage, phase: int) -> bool:
        """Whether what `maker` computed is still there in `phase`."""
        if maker.phase >= phase or use in self._kept:
            return maker.phase <= phase
        nbytes = use.node.spec.nbytes // min(use.grid.points, len(use.grid.locales or ()) or self._locales)
        if nbytes > self._free_bytes:
            return False
        self._free_bytes -= nbytes
        self._kept.add(use)
        return True
