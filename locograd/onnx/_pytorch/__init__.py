"""PyTorch exports for prediction. What training needs is restored if the file tells enough, or else refused."""

from locograd.onnx._faults import Faults
from locograd.onnx._program import Program
from locograd.onnx._pytorch import older, restoring
from locograd.onnx._pytorch.faults import faults_of
from locograd.onnx._pytorch.notes import Original
from locograd.onnx._roles import Role, part_statistics, roles, stated_roles
from locograd.onnx._types import Known, Proto

__all__ = ["Original", "recover"]


def recover(
    graph: Proto, original: Original, program: Program, initializers: dict[str, Known]
) -> tuple[dict[str, Role], Faults]:
    """Change `program` and `initializers` to train as the original did. Give the roles, and where that fails."""
    stated = stated_roles(graph)
    if original.has_notes:
        restoring.restore_calls(program, initializers, original)
    else:
        older.restore_dropout(program)
        older.restore_ties(program, initializers)
    restoring.restore_statistics(program)
    part_statistics(program, initializers)
    if not original.has_notes:
        state = roles(program, initializers, stated)
        return state, older.faults_of(program, initializers, state, stated)
    restoring.restore_ties(program, initializers, original)
    restoring.part_equals(program, initializers, original)
    state = dict.fromkeys(roles(program, initializers, stated), "buffer")
    faults = faults_of(program, initializers, original)
    for name in initializers:
        if (name in original.parameters_in or name in faults.weights) and name not in program.for_shapes:
            state[name] = "parameter"
    return state, faults
