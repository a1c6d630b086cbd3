"""Decides what each kernel of a stage reads, computes and writes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from locograd._graph import topological
from locograd._kernels import can_compile, is_shift
from locograd._ops.elementwise import FUNCTIONS, Elementwise
from locograd._ops.reduce import Reduce
from locograd._plan.fuse import Operands, fused
from locograd._plan.stage import Fetched, Use

_LONGEST_CHAIN = 64  # compile time grows faster than a chain's length
_DEEPEST_REPEAT = 4  # ops in a row that a kernel computes again rather than read


class Kernel(NamedTuple):
    """From `inputs`, by way of `shifts`, which it reads in place, it computes `links` and writes `outputs`."""

    inputs: list[Use | Fetched]
    shifts: list[Use]
    links: list[Use]
    outputs: list[Use]


def steps_for(
    uses: Sequence[Use], operands: Operands, wanted: Collection[Use], worth_compiling: Callable[[Sequence[Use]], bool]
) -> list[Use | Kernel]:
    """Single ops and kernels, in running order, which leave the values `wanted` behind."""
    fusable = {use for use in uses if can_compile(use.node.op, [source.dtype for source in use.node.inputs])}
    steps: list[Use | list[Use]] = []
    for group in fused(uses, operands, fusable):
        for part in (group[i : i + _LONGEST_CHAIN] for i in range(0, len(group), _LONGEST_CHAIN)):
            steps += [part] if part[0] in fusable and worth_compiling(part) else part
    chained = {use for step in steps if isinstance(step, list) for use in step}
    skipped = _never_stored(uses, operands, wanted, chained)

    needed: set[Use | Fetched] = set(wanted)
    result: list[Use | Kernel] = []
    for step in reversed(steps):
        if isinstance(step, list) and (outputs := [use for use in step if use in needed]):
            result.append(kernel := _kernel(set(step), outputs, operands, skipped))
            needed.update(kernel.inputs)
        elif isinstance(step, Use) and step not in skipped:
            result.append(step)
            needed.update(operands[step])
    return result[::-1]


def _never_stored(uses: Sequence[Use], operands: Operands, wanted: Collection[Use], chained: set[Use]) -> set[Use]:
    """What only kernels read, and each can have for less than the trip through memory would cost."""
    readers: dict[Use | Fetched, list[Use]] = defaultdict(list)
    for use in uses:
        for operand in operands[use]:
            readers[operand].append(use)
    shifts: set[Use] = set()
    for use in reversed(uses):
        if is_shift(use.node.op) and use not in wanted and all(r in chained or r in shifts for r in readers[use]):
            shifts.add(use)
    depth: dict[Use | Fetched, int] = {}
    for use in uses:
        if use in chained and use not in wanted and _is_light(use, operands[use]):
            steps = 1 + max(depth.get(operand, 0) for operand in operands[use])
            if steps <= _DEEPEST_REPEAT and all(r in chained and _is_as_large(r, use) for r in readers[use]):
                depth[use] = steps
    return shifts | {use for use in uses if use in depth}


def _is_light(use: Use, operands: Sequence[Use | Fetched]) -> bool:
    """Plain arithmetic on one array of its size, like a centred or a scaled value: storing that instead is no worse."""
    op, spec = use.node.op, use.node.spec
    large = {operand for operand in operands if operand.node.spec.size == spec.size}
    if not isinstance(op, Elementwise) or FUNCTIONS[op.function].source is None or len(large) != 1:
        return False
    node = large.pop().node
    return node.spec.nbytes <= spec.nbytes and not (is_shift(node.op) or isinstance(node.op, Reduce))


def _is_as_large(reader: Use, use: Use) -> bool:
    return reader.node.spec.size <= use.node.spec.size


def _kernel(own: set[Use], outputs: list[Use], operands: Operands, skipped: set[Use]) -> Kernel:
    def inside(value: Use | Fetched) -> Sequence[Use | Fetched]:
        return operands[value] if isinstance(value, Use) and (value in own or value in skipped) else ()

    # The order follows the data alone, so that the like parts of a model's layers share one compiled kernel.
    kernel = Kernel([], [], [], outputs)
    results: list[Use | Fetched] = [*outputs]
    for value in topological(results, inside):
        if isinstance(value, Use) and inside(value):
            (kernel.shifts if is_shift(value.node.op) else kernel.links).append(value)
        else:
            kernel.inputs.append(value)
    return kernel
