"""Makes PyTorch's exports trainable. They are made for prediction, and leave out what only training needs.

`recover` restores that where the file tells enough (`notes`, `restoring`), and reports the rest (`faults`).
"""

from locograd.onnx._program import Program
from locograd.onnx._pytorch import restoring, torchscript
from locograd.onnx._pytorch.faults import faults_of
from locograd.onnx._pytorch.notes import Original
from locograd.onnx._roles import Role, infer_roles, split_statistics, stated_roles
from locograd.onnx._types import Known, Proto
from locograd.onnx._untrainable import Faults

__all__ = ["Original", "recover"]


def recover(
    graph: Proto, original: Original, program: Program, initializers: dict[str, Known]
) -> tuple[dict[str, Role], Faults]:
    """Changes `program` and `initializers` to train as the original did. Returns the roles, and what is lost."""
    stated = stated_roles(graph)
    if original.has_notes:
        restoring.restore_calls(program, initializers, original)
    else:
        torchscript.restore_dropout(program)
        torchscript.restore_ties(program, initializers)
    restoring.restore_statistics(program)
    split_statistics(program, initializers)
    if not original.has_notes:
        state = infer_roles(program, initializers, stated)
        return state, torchscript.faults_of(program, initializers, state, stated)
    restoring.restore_ties(program, initializers, original)
    restoring.split_equals(program, initializers, original)
    state = dict.fromkeys(infer_roles(program, initializers, stated), "buffer")
    faults = faults_of(program, initializers, original)
    for name in initializers:
        if (name in original.parameters_in or name in faults.weights) and name not in program.for_shapes:
            state[name] = "parameter"
    return state, faults
