"""Decides what each fused kernel of a stage reads, recomputes and writes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from locograd._graph import topological
from locograd._kernels import can_compile
from locograd._kernels.fusion.fused_op import DEAREST_REPEAT
from locograd._plan.codegen.grouping import Operands, group_for_fusion
from locograd._plan.partition.stage import Fetched, Use

_LONGEST_KERNEL = 64  # compile time grows faster than the number of ops


class Kernel(NamedTuple):
    """A planned kernel: it reads `inputs`, in place through `shifts`, computes `ops` and writes `outputs`."""

    inputs: list[Use | Fetched]
    shifts: list[Use]
    ops: list[Use]
    outputs: list[Use]
    first: Use  # of its own ops, as against those that it repeats; errors and profiles name this one


def calls_for(
    uses: Sequence[Use],
    operands: Operands,
    wanted: Collection[Use],
    worth_compiling: Callable[[Sequence[Use]], bool],
    on_gpus: bool,
) -> list[Use | Kernel]:
    """Single ops and kernels, in running order, which leave the values `wanted` behind."""
    fusable = {use for use in uses if can_compile(use.node.op, [source.dtype for source in use.node.inputs], on_gpus)}
    calls: list[Use | list[Use]] = []
    for group in group_for_fusion(uses, operands, fusable):
        for part in (group[i : i + _LONGEST_KERNEL] for i in range(0, len(group), _LONGEST_KERNEL)):
            calls += [part] if part[0] in fusable and worth_compiling(part) else part
    fused = {use for call in calls if isinstance(call, list) for use in call}
    skipped = _never_stored(uses, operands, wanted, fused, set() if on_gpus else fusable - fused)

    needed: set[Use | Fetched] = set(wanted)
    result: list[Use | Kernel] = []
    for call in reversed(calls):
        if isinstance(call, list) and (outputs := [use for use in call if use in needed]):
            result.append(kernel := _kernel(call, outputs, operands, skipped))
            needed.update(kernel.inputs)
        elif isinstance(call, Use) and call not in skipped:
            result.append(call)
            needed.update(operands[call])
    return result[::-1]


def _never_stored(
    uses: Sequence[Use], operands: Operands, wanted: Collection[Use], fused: set[Use], unfused: set[Use]
) -> set[Use]:
    """What only kernels read, and each can have for less than the trip through memory or Python would cost."""
    readers: dict[Use | Fetched, list[Use]] = defaultdict(list)
    for use in uses:
        for operand in operands[use]:
            readers[operand].append(use)
    shifts: set[Use] = set()
    for use in reversed([use for use in uses if use.node.op.fusion.role == "shift" and use not in wanted]):
        if all(reader in fused or reader in shifts for reader in readers[use]):
            shifts.add(use)
    scalars: set[Use] = set()
    for use in reversed([use for use in uses if use in unfused and use not in wanted and use.node.spec.size == 1]):
        role, _, _, cost = use.node.op.fusion
        if role == "map" and cost <= DEAREST_REPEAT and all(x in fused or x in scalars for x in readers[use]):
            scalars.add(use)
    candidates = [
        use
        for use in uses
        if use in fused and use not in wanted and use.node.op.fusion.role == "map"
        if all(reader in fused and reader.node.spec.size <= use.node.spec.size for reader in readers[use])
    ]
    return shifts | scalars | _repeatable(candidates, operands)


def _repeatable(candidates: Sequence[Use], operands: Operands) -> set[Use]:
    """The values to recompute: those that a few ops make of one stored array of their size, as in an activation.

    That array is stored in their place, so no more arrays are stored than before, and mostly fewer.
    """
    base: dict[Use | Fetched, Use | Fetched] = {}
    ops_behind: dict[Use | Fetched, set[Use]] = {}
    for use in candidates:
        large = [operand for operand in operands[use] if operand.node.spec.size == use.node.spec.size]
        bases = {base.get(operand, operand) for operand in large}
        ops = {use}.union(*(ops_behind.get(operand, ()) for operand in large))
        cost = sum(op.node.op.fusion.cost for op in ops)
        if len(bases) == 1 and cost <= DEAREST_REPEAT and _stands_in(stored := bases.pop(), use):
            base[use], ops_behind[use] = stored, ops
    return {use for use in candidates if use in base}


def _stands_in(stored: Use | Fetched, use: Use) -> bool:
    """Whether to store `stored` in place of `use`. Random bits, say, are larger than the mask that is made of them."""
    node = stored.node
    is_mask = use.node.dtype.kind == "b" and node.dtype.kind == "f"
    return (is_mask or node.spec.nbytes <= use.node.spec.nbytes) and node.op.fusion.role not in ("shift", "reduce")


def _kernel(group: Sequence[Use], outputs: list[Use], operands: Operands, skipped: set[Use]) -> Kernel:
    own = set(group)

    def inside(value: Use | Fetched) -> Sequence[Use | Fetched]:
        return operands[value] if isinstance(value, Use) and (value in own or value in skipped) else ()

    # The order follows the data alone, so that the like parts of a model's layers share one compiled kernel.
    kernel = Kernel([], [], [], outputs, group[0])
    results: list[Use | Fetched] = [*outputs]
    for value in topological(results, inside):
        if isinstance(value, Use) and inside(value):
            (kernel.shifts if value.node.op.fusion.role == "shift" else kernel.ops).append(value)
        else:
            kernel.inputs.append(value)
    return kernel
