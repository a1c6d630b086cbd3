"""Loop fusion: groups a stage's elementwise ops, and the reductions among them, into kernels."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from math import prod
from typing import TypeAlias

from locograd._ops.nn.convolution import ConvInputGrad, Convolve
from locograd._ops.nn.pooling import PoolSpread, PoolTake
from locograd._plan.grid import View
from locograd._plan.partition.stage import Fetched, Use

Operands: TypeAlias = Mapping[Use, Sequence[Use | Fetched]]

_LONGEST_ROW = 1 << 16  # elements; a kernel passes over a row several times, so it must stay in cache
_CHANNELS_LAST = (Convolve, ConvInputGrad, PoolTake, PoolSpread)  # in their results
_FEWEST_LANES = 8  # channels that fill a vector


def group_for_fusion(uses: Sequence[Use], operands: Operands, fusable: Collection[Use]) -> list[list[Use]]:
    """`uses` in groups that can run one after another. Only fusable uses that loop over one view share a group."""
    grouping = _Grouping(uses, operands, fusable)
    grouping.hasten_reductions()
    # Python runs several times faster while no large array has pushed it out of the cache, so scalar ops go together.
    position = {use: i - len(uses) * grouping.is_early_scalar(use) for i, use in enumerate(uses)}
    return _in_running_order(grouping.groups(), grouping.consumers, position)


class _Grouping:
    """Groups ops by height: the number of kernel boundaries between an op and the end of the stage.

    At first that is as few as can be, which puts each op next to its consumer. A path between two ops of equal height
    crosses no boundary, so their groups form no cycle.
    """

    def __init__(self, uses: Sequence[Use], operands: Operands, fusable: Collection[Use]) -> None:
        self._uses, self._operands = uses, operands
        self.consumers: dict[Use, list[Use]] = {use: [] for use in uses}
        self._readers: dict[Use | Fetched, list[Use]] = defaultdict(list)
        for use in uses:
            for operand in operands[use]:
                self._readers[operand].append(use)
                if isinstance(operand, Use) and operand in self.consumers:
                    self.consumers[operand].append(use)

        self._loops: dict[Use | Fetched, int] = {}  # the number of the view that it loops over
        self._per_row: set[Use | Fetched] = set()  # reductions of rows, and what follows from them in their shape
        self._ends: set[Use | Fetched] = set()  # other reductions, which are known only when their kernel ends
        self._classify([use for use in uses if use in fusable])

        self._height: dict[Use | Fetched, int] = {}
        for use in reversed(uses):
            after = [self._height[other] + (not self._joins(use, other)) for other in self.consumers[use]]
            self._height[use] = max(after, default=0)
        for use in uses:  # scalars and views that wait for nothing go to the top, where they hold no group down
            is_light = use.node.op.cheap or all(x.node.spec.size == 1 for x in operands[use])
            if is_light and all(self._height.get(x, len(uses)) >= len(uses) for x in operands[use]):
                self._height[use] += len(uses)

    def is_early_scalar(self, use: Use) -> bool:
        return self._height[use] >= len(self._uses) and use.node.spec.size == 1

    def _classify(self, uses: Sequence[Use]) -> None:
        rows: dict[View, tuple[int, ...]] = {}
        images = self._channels_last(uses)
        for use in uses:
            op, source = use.node.op, self._operands[use][0]
            is_read = op.fusion.role == "reduce" and self.consumers[use]
            if is_read and source not in images and _is_row(op.fusion.axes, source.node.shape):
                rows.setdefault(source.view, op.fusion.axes)
        numbers: dict[View, int] = {}
        for use in uses:
            op, operands = use.node.op, self._operands[use]
            if op.fusion.role == "reduce":
                view = operands[0].view
                row = set(rows.get(view, ()))
                if row.isdisjoint(op.fusion.axes) or row.issubset(op.fusion.axes):
                    self._loops[use] = numbers.setdefault(view, len(numbers))
                    (self._per_row if row == set(op.fusion.axes) else self._ends).add(use)
            elif like := [x for x in operands if x in self._per_row and x.node.shape == use.node.shape]:
                self._loops[use] = self._loops[like[0]]
                self._per_row.add(use)
            else:
                self._loops[use] = numbers.setdefault(use.view, len(numbers))

    def _channels_last(self, uses: Sequence[Use]) -> set[Use | Fetched]:
        """The values whose last axes are not the last in memory, so that rows of them would have to be copied."""
        found = {x for x in self._readers if isinstance(x.node.op, _CHANNELS_LAST) and x.node.shape[1] >= _FEWEST_LANES}
        for use in uses:
            if any(x in found and x.node.shape == use.node.shape for x in self._operands[use]):
                found.add(use)
        return found

    def _joins(self, producer: Use | Fetched, consumer: Use) -> bool:
        return producer not in self._ends and self._loops.get(producer, -1) == self._loops.get(consumer)

    def groups(self, siblings: bool = True) -> list[list[Use]]:
        leader: dict[Use | Fetched, Use | Fetched] = {use: use for use in self._uses}

        def find(use: Use | Fetched) -> Use | Fetched:
            while leader[use] != use:
                leader[use] = leader[leader[use]]
                use = leader[use]
            return use

        first_reader: dict[object, Use] = {}
        for use in self._uses:
            if use not in self._loops:
                continue
            for operand in self._operands[use]:
                if self._joins(operand, use) and self._height[operand] == self._height[use]:
                    leader[find(operand)] = find(use)
                elif siblings and self._fills_loops(operand, use):
                    sibling = first_reader.setdefault((operand, self._loops[use], self._height[use]), use)
                    leader[find(sibling)] = find(use)
        groups: dict[Use | Fetched, list[Use]] = defaultdict(list)
        for use in self._uses:
            groups[find(use)].append(use)
        return list(groups.values())

    def _fills_loops(self, operand: Use | Fetched, use: Use) -> bool:
        """Whether `use` reads an element of `operand` at each turn of its loops."""
        is_reduction = use.node.op.fusion.role == "reduce"
        return is_reduction or (use not in self._per_row and operand.node.shape == use.node.shape)

    def hasten_reductions(self) -> None:
        """A group that leaves only sums becomes a by-product of one that has its operands at hand.

        Whichever of the two is lower moves up, if its operands allow.
        """
        height, groups = self._height, self.groups(siblings=False)
        summing = {use for group in groups if self._leaves_only_sums(group) for use in group}
        for group in sorted(groups, key=lambda group: -height[group[0]]):
            if group[0] not in self._loops:
                continue
            inside = set(group)
            edges = [(x, use) for use in group for x in self._operands[use] if x not in inside]
            limits = [height[x] - (not self._joins(x, use)) for x, use in edges if x in height]
            # Each once: a large group may read one value thousands of times.
            read = {(x, self._loops[use], use in summing) for x, use in edges if self._fills_loops(x, use)}
            hosts = [
                height[host]
                for x, loops, is_summing in read
                for host in (x, *self._readers[x])
                if host not in inside and self._loops.get(host) == loops and (is_summing or host in summing)
            ]
            reachable = [h for h in hosts if height[group[0]] <= h <= min(limits, default=h)]
            height.update(dict.fromkeys(group, max(reachable, default=height[group[0]])))

    def _leaves_only_sums(self, group: Sequence[Use]) -> bool:
        inside = set(group)
        results = [use for use in group if not self.consumers[use] or not inside.issuperset(self.consumers[use])]
        return all(use in self._ends or use in self._per_row for use in results)


def _is_row(axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    length = prod(shape[axes[0] :])
    return axes == tuple(range(axes[0], len(shape))) and length <= _LONGEST_ROW and length < prod(shape)


def _in_running_order(
    groups: list[list[Use]], consumers: dict[Use, list[Use]], position: dict[Use, int]
) -> list[list[Use]]:
    number = {use: position[group[-1]] for group in groups for use in group}
    by_number = {number[group[0]]: group for group in groups}
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(by_number, ()))
    for use, others in consumers.items():
        for other in others:
            if number[other] != number[use]:
                sorter.add(number[other], number[use])
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for item in sorter.get_ready():
            heappush(ready, item)
        order.append(heappop(ready))
        sorter.done(order[-1])
    return [by_number[item] for item in order]
