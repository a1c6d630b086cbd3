"""Runs a PyTorch module on its examples, to find what `torch.export` would lose without a word."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from locograd._base.errors import UnsupportedTypeError
from locograd._graph import topological
from locograd._torch.library import is_tensor, map_tensors, pytorch, tensors_in
from locograd._torch.program import Program


@contextmanager
def restoring(module: Any) -> Iterator[None]:
    """Undoes what `forward` assigns to the module and its parts, or puts in their lists and dicts."""
    members = [x for each in module.modules() for x in (vars(each), *vars(each).values())]
    saved = [(x, x.copy()) for x in members if type(x) in (dict, OrderedDict, defaultdict, list)]
    try:
        yield
    finally:
        for container, before in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def train(module: Any, mode: bool) -> None:
    """The module's own `train`, which may do more than set the mode."""
    before = {name: x.detach().clone() for name, x in _state(module).items() if x is not None}
    module.train(mode)
    after = _state(module)
    for name, old in before.items():
        if _described(old) != _described(new := after.get(name)) or not pytorch().allclose(old, new, 0, 0, True):
            raise UnsupportedTypeError(f"this module's train() changes {name}, which its copy's would not")


def _state(module: Any) -> dict[str, Any]:
    """Its parameters and buffers, with those that are None."""
    tables = [(path, each._parameters | each._buffers) for path, each in module.named_modules()]
    return {f"{path}.{name}".lstrip("."): x for path, table in tables for name, x in table.items()}


def _calls(module: Any, inputs: Any, with_gradients: bool, count: int) -> list[tuple[list[Any], dict[str, Any]]]:
    """The outputs and the state after calls that start alike, but for the attributes that earlier ones have changed.

    It leaves the module, the inputs and PyTorch's random numbers as they were.
    """

    def copy(x: Any, is_tracked: bool = with_gradients) -> Any:
        return x.detach().requires_grad_(is_tracked and (x.is_floating_point() or x.is_complex())).clone()

    def fill(tables: list[tuple[Any, dict[str, Any]]]) -> None:
        tensors = {id(x): x for _, given in tables for x in given.values() if is_tensor(x)}
        copies = {key: copy(x, with_gradients and isinstance(x, torch.nn.Parameter)) for key, x in tensors.items()}
        for table, given in tables:
            table.update({name: copies.get(id(x), x) for name, x in given.items()})

    torch, results = pytorch(), []
    state = [(table, dict(table)) for each in module.modules() for table in (each._parameters, each._buffers)]
    with restoring(module), torch.random.fork_rng():
        fill([(vars(each), dict(vars(each))) for each in module.modules()])
        for _ in range(count):
            fill(state)
            torch.manual_seed(0)
            args, kwargs = map_tensors(copy, inputs)
            results.append((tensors_in(module(*args, **kwargs)), _state(module)))
    return results


def _random_states() -> Any:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest


def refuse_what_is_lost(module: Any, inputs: Any) -> None:
    """`inputs` are the arguments and the keywords."""
    before = _random_states()
    (outputs, state), again = _calls(module, inputs, True, 2)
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
    for name, old in _state(module).items():
        if (was := _described(old)) != (now := _described(state.get(name))):
            raise UnsupportedTypeError(f"forward turns {name} from {was} into {now}; it must keep its shape and dtype")
    try:
        pytorch().testing.assert_close(again, (outputs, state), equal_nan=True)
    except AssertionError:
        raise UnsupportedTypeError(
            "this module's second call differs from its first by an attribute that forward changes, and every step "
            "would be the first. Keep it in a buffer, or call the module before the import if it only sets itself up"
        ) from None


def _described(x: Any) -> str:
    return "None" if x is None else f"{x.dtype} {tuple(x.shape)}"


def conditions_for_length_one(module: Any, inputs: Any, exported: Any, program: Program) -> Iterator[str]:
    """`torch.export` takes a free length to be at least 2. So this tries whether its graph holds for 1 too."""
    shapes = list(program.inputs.values())

    def holds_for(symbols: list[str]) -> bool:
        indices = (tuple(slice(1 if length in symbols else None) for length in shape) for shape in shapes)
        return _is_faithful(module, map_tensors(lambda x: x[next(indices)], inputs), exported)

    free = dict.fromkeys(length for shape in shapes for length in shape if length.isidentifier())
    short = [symbol for symbol in free if holds_for([symbol])]
    yield from (f"{symbol} >= {1 if symbol in short else 2}" for symbol in free)
    if len(short) > 1 and not holds_for(short):
        yield f"max({', '.join(short)}) >= 2"


def _is_faithful(module: Any, inputs: Any, exported: Any) -> bool:
    state = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    state |= exported.constants
    torch, signature = pytorch(), exported.graph_signature
    given = iter(pytorch("torch.utils._pytree").tree_leaves(inputs))
    arguments = [state[spec.target] if spec.target else next(given) for spec in signature.input_specs]
    try:
        with torch.no_grad(), torch.random.fork_rng():
            [(expected, _)] = _calls(module, inputs, False, 1)
            torch.manual_seed(0)
            results = exported.graph_module.forward(*map_tensors(torch.clone, arguments))  # a call prints errors
        pairs = zip(results, signature.output_specs, strict=True)
        actual = tensors_in([result for result, spec in pairs if spec.kind.name == "USER_OUTPUT"])
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except Exception:  # whatever `forward` raises for such an input
        return False
    return True
