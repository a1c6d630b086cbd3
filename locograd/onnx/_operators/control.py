"""Control flow (If, Loop, Scan), and the operators on sequences of tensors."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from locograd._base.dtypes import INT64
from locograd._base.errors import FormatError, ShapeError
from locograd._functions.creation import tensor
from locograd._tensor.tensor import Tensor
from locograd._transforms.control_flow import scan
from locograd.onnx._operators.shapes import equal_sizes, split_by_sizes
from locograd.onnx._program import Body, require_known
from locograd.onnx._registry import Value, operator, scalar

_MOST_TRIPS = 100_000


@operator("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> Value:
    if isinstance(condition, np.ndarray):
        return tuple((then_branch if condition.item() else else_branch)())
    pairs = list(zip(then_branch(), else_branch(), strict=True))
    if any(isinstance(first, list) or first.shape != second.shape for first, second in pairs):
        require_known(condition, "with branches that give different shapes, its condition")
    return tuple(np.where(condition.reshape(()), *pair) for pair in pairs)


@operator("Loop", "trips condition")
def loop(trips: Value, condition: Value, *carried: Value, body: Body) -> Value:
    """It is unrolled, since its body may index and shape by the iteration's number."""
    goes_on, rows, state = np.array(condition is None or scalar(condition)), [], list(carried)
    for number in count() if trips is None else range(scalar(trips)):
        if not require_known(goes_on, "its condition").item():
            break
        if (trips is not None and condition is None and scalar(trips) > _MOST_TRIPS) or number == _MOST_TRIPS:
            raise FormatError(f"a loop is unrolled, and the limit is {_MOST_TRIPS:,} iterations")
        wish, *results = body(np.array(number, INT64), goes_on, *state)
        goes_on = goes_on if condition is None and trips is not None else wish
        state = results[: len(carried)]
        rows.append(results[len(carried) :])
    if not rows and len(body.program.outputs) > 1 + len(carried):
        raise ShapeError("a loop without iterations does not say what shapes it would stack")
    return *state, *(np.stack(column) for column in zip(*rows, strict=True))


@operator("Scan", folds=False, since=9)
def scan_(
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Value:
    carried = len(operands) - num_scan_inputs

    def step(state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        results = [value if isinstance(value, Tensor) else tensor(value) for value in body(*state, *row)]
        return results[:carried], results[carried:]

    def at(options: Sequence[int], position: int) -> int:
        return options[position] if options else 0

    rows = [
        np.moveaxis(x, at(scan_input_axes, i), 0)[:: -1 if at(scan_input_directions, i) else 1]
        for i, x in enumerate(operands[carried:])
    ]
    last, stacks = scan(step, list(operands[:carried]), rows)
    return *last, *(
        np.moveaxis(y[:: -1 if at(scan_output_directions, i) else 1], 0, at(scan_output_axes, i))
        for i, y in enumerate(stacks)
    )


operator("SequenceConstruct")(lambda *items: list(items))
operator("SequenceEmpty")(lambda *, dtype=0: [])
operator("SequenceLength")(lambda items: np.array(len(items), INT64))
operator("SequenceAt", "position")(lambda items, position: items[scalar(position)])


@operator("SequenceInsert", "position")
def sequence_insert(items: list[Value], item: Value, position: Value = None) -> list[Value]:
    place = len(items) if position is None else scalar(position)
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase", "position")
def sequence_erase(items: list[Value], position: Value = None) -> list[Value]:
    rest = list(items)
    del rest[-1 if position is None else scalar(position)]
    return rest


@operator("SplitToSequence", "split")
def split(x: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    parts = split_by_sizes(x, axis, split if isinstance(split, list) else equal_sizes(x.shape[axis], split or 1))
    return [np.squeeze(part, axis) for part in parts] if split is None and not keepdims else parts


@operator("ConcatFromSequence")
def concat_sequence(items: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (np.stack if new_axis else np.concatenate)(items, axis)
