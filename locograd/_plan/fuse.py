"""Groups a stage's elementwise ops into kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from locograd._plan.stage import Fetched, Use


def fused(
    uses: Sequence[Use], operands: dict[Use, list[Use | Fetched]], fusable: Callable[[Use], bool]
) -> list[list[Use]]:
    """`uses` in groups that can run one after another. Only fusable uses with equal views share a group."""
    consumers: dict[Use, list[Use]] = {use: [] for use in uses}
    for use in uses:
        for operand in operands[use]:
            if isinstance(operand, Use) and operand in consumers:
                consumers[operand].append(use)
    kind = {use: use.view for use in uses if fusable(use)}

    def joins(producer: Use, consumer: Use) -> bool:
        return producer in kind and kind[producer] == kind.get(consumer)

    # Counting kernel boundaries from the end puts each op as late as it can go, next to its consumer.
    # A path between two ops of equal height crosses no boundary, so their groups form no cycle.
    height: dict[Use, int] = {}
    for use in reversed(uses):
        height[use] = max((height[other] + (not joins(use, other)) for other in consumers[use]), default=0)

    leader = {use: use for use in uses}

    def find(use: Use) -> Use:
        while leader[use] != use:
            leader[use] = leader[leader[use]]
            use = leader[use]
        return use

    for use in uses:
        for other in consumers[use]:
            if joins(use, other) and height[use] == height[other]:
                leader[find(use)] = find(other)

    groups: dict[Use, list[Use]] = defaultdict(list)
    for use in uses:
        groups[find(use)].append(use)
    return _in_running_order(list(groups.values()), consumers, {use: i for i, use in enumerate(uses)})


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
