"""The elementwise functions that a fused kernel can apply to arrays of one dtype."""

import locograd as lg
from locograd._ops.math.elementwise import FUNCTIONS, call


def fusable_functions(inputs):
    """Each op that takes the first one or two of `inputs` without a cast, with its arity."""
    ops = []
    for name, function in FUNCTIONS.items():
        if function.source and name not in ("cast", "where"):
            arity = 1 + ("{1}" in function.source)
            try:
                node = call(name, *(lg.tensor(array)._node for array in inputs[:arity]))
            except TypeError:
                continue  # NumPy lacks it for this dtype too
            if all(source.dtype == inputs[0].dtype for source in node.inputs):
                ops.append((node.op, arity))
    return ops
