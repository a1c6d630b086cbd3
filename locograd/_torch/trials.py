"""Runs a PyTorch module on its examples, to find what `torch.export` would lose without a word."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from locograd._base.errors import UnsupportedTypeError
from locograd._graph import topological
from locograd._torch.library import map_tensors, pytorch, tensors_in
from locograd._torch.program import Program


def _call(module: Any, inputs: Any, with_gradients: bool) -> Any:
    """It leaves the module, the inputs and PyTorch's random numbers as they were."""

    def copy(x: Any) -> Any:
        is_tracked = with_gradients and (x.is_floating_point() or x.is_complex())
        return x.detach().requires_grad_(is_tracked).clone()

    torch, state = pytorch(), {name: copy(x) for name, x in module.named_parameters()}
    state |= {name: x.detach().clone() for name, x in module.named_buffers()}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.func.functional_call(module, state, *map_tensors(copy, inputs))


def _random_states() -> Any:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


def refuse_what_is_lost(module: Any, inputs: Any) -> None:
    """`inputs` are the arguments and the keywords."""
    before = _random_states()
    outputs = tensors_in(_call(module, inputs, True))
    if _random_states() != before:
        raise UnsupportedTypeError(
            "this module draws numbers from Python's or NumPy's generator, and every step would get the same; "
            "draw them with PyTorch"
        )
    roots = [x.grad_fn for x in outputs if x.grad_fn]
    for node in topological(roots, lambda node: [source for source, _ in node.next_functions if source]):
        if isinstance(node, pytorch().autograd.function.BackwardCFunction):
            raise UnsupportedTypeError(
                f"this module has a backward of its own, {node.name()}, which torch.export drops. Write it with "
                "plain operators and detach(), and turn off backward hooks and gradient checkpointing"
            )


def conditions_for_length_one(module: Any, inputs: Any, exported: Any, program: Program) -> Iterator[str]:
    """`torch.export` takes a free length to be at least 2. So this tries whether its graph holds for 1 too."""
    shapes = list(program.inputs.values())
    for symbol in dict.fromkeys(length for shape in shapes for length in shape if length.isidentifier()):
        indices = (tuple(slice(1 if length == symbol else None) for length in shape) for shape in shapes)
        short = map_tensors(lambda x, indices=indices: x[next(indices)], inputs)
        yield f"{symbol} >= {1 if _is_faithful(module, short, exported) else 2}"


def _is_faithful(module: Any, inputs: Any, exported: Any) -> bool:
    state = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    state |= exported.constants
    torch, signature = pytorch(), exported.graph_signature
    given = iter(pytorch("torch.utils._pytree").tree_leaves(inputs))
    arguments = [state[spec.target] if spec.target else next(given) for spec in signature.input_specs]
    try:
        with torch.no_grad(), torch.random.fork_rng():
            expected = tensors_in(_call(module, inputs, False))
            torch.manual_seed(0)
            results = exported.graph_module(*map_tensors(torch.clone, arguments))
        pairs = zip(results, signature.output_specs, strict=True)
        actual = tensors_in([result for result, spec in pairs if spec.kind.name == "USER_OUTPUT"])
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except Exception:  # whatever `forward` raises for such an input
        return False
    return True
