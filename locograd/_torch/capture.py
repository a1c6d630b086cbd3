"""Turns what `torch.export` captures of a module into a `Program`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from traceback import walk_tb
from typing import Any

from locograd._base.dtypes import DType, as_dtype
from locograd._base.errors import UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._torch.library import is_tensor, pytorch, tensors_in
from locograd._torch.operators import RULES, SIZE_FUNCTIONS
from locograd._torch.program import Instruction, Program, Reference, mapped

_IGNORED_ARGUMENTS = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}
_IGNORED_OPERATORS = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_IN_PLACE = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}
_RESHAPING_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"}  # they write no memory
_CONVERSIONS = {"to", "type_as", "contiguous"}  # with nothing to do they give their input, and so its gradient
_DROPOUTS = {"dropout.default", "feature_dropout.default"}  # as these do, though export takes them to copy it


def dtype_of(dtype: Any) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every axis of the inputs is free, as far as `forward` lets it be."""
    torch = pytorch()
    shapes = torch.export.ShapesCollection()
    for x in tensors_in((args, kwargs)):
        shapes[x] = dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO)
    dropped: list[str] = []

    def call(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():
            dropped.append("inference_mode, so gradients would flow; use no_grad")
        if function == torch.Tensor.data.__set__:
            return dropped.append("an assignment to .data; use .data.copy_()")
        return args[0].detach() if function == torch.Tensor.data.__get__ else function(*args, **kwargs or {})

    try:
        with type("Mode", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call})():
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        advice = " Set use_cache=False in the model's config." * ("Cache" in cause)
        callers = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
        advice += " With a mask, say whether it is causal, as by is_causal." * ("_detect_is_causal_mask" in callers)
        raise UnsupportedTypeError(f"torch.export cannot capture this module: {cause}{advice}") from error
    if dropped:
        raise UnsupportedTypeError(f"torch.export drops {dropped[0]}")
    return exported


def program_of(exported: Any, module: Any) -> Program:
    program, graph, signature = Program(), exported.graph_module, exported.graph_signature
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    for node, spec in zip(inputs, signature.input_specs, strict=True):
        if spec.kind.name in ("PARAMETER", "BUFFER"):
            program.state[node.name] = spec.target
        elif spec.kind.name == "CONSTANT_TENSOR":
            constant = exported.constants[spec.target]
            if (name := _buffer_behind(constant, module)) is None:
                program.constants[node.name] = tensor(constant.detach().cpu())
            else:
                program.state[node.name] = name
        elif is_tensor(value := node.meta.get("val")):
            program.inputs[node.name] = tuple(_source(_expression(length)) for length in value.shape)
    program.conditions = list(dict.fromkeys(_conditions(exported, [node.meta.get("val") for node in inputs])))
    reader = _GraphReader()
    tensors = {*program.state, *program.constants, *program.inputs}
    given = [Reference(node.name) if node.name in tensors else node.meta.get("val") for node in inputs]
    results = dict(enumerate(reader.read(graph, given, "", True)))
    if reader.unsupported:
        listed = "; ".join(f"{name}, {place}" for name, place in reader.unsupported.items())
        raise UnsupportedTypeError(f"this module uses operators that are not supported: {listed}")
    for number, spec in enumerate(signature.output_specs):
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
            program.assigned[spec.target] = results[number]
        if spec.kind.name != "USER_OUTPUT":
            del results[number]
    program.instructions = reader.instructions
    program.outputs = _plain(exported.call_spec.out_spec.unflatten(list(results.values())))
    return program


def _buffer_behind(constant: Any, module: Any) -> str | None:
    """Export makes a detached constant of a parameter or buffer that `forward` reaches another way, as by a list."""
    buffers = dict(module.named_buffers())
    for name, x in [*module.named_parameters(), *buffers.items()]:
        if constant.numel() and x.untyped_storage().data_ptr() == constant.untyped_storage().data_ptr():
            if name in buffers and x.is_set_to(constant):
                return str(name)
            raise UnsupportedTypeError(
                f"forward reaches {name} through a plain attribute, which torch.export takes for a constant; "
                "read it from the module that it belongs to"
            )
    return None


def _plain(output: Any) -> Any:
    """Without PyTorch's or a library's classes, so that the module needs neither."""
    if is_dataclass(output) and not isinstance(output, Mapping | Reference):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping | list | tuple):
        return mapped(_plain, output)
    if not isinstance(output, Reference | bool | int | float | str | None):
        raise UnsupportedTypeError(f"a module may return tuples, lists and dicts of tensors, not a {type(output)}")
    return output


def _expression(length: Any) -> Any:
    return length if isinstance(length, int) else length.node.expr


def _source(expression: Any) -> str:
    return str(pytorch("torch.utils._sympy.printers").PythonPrinter().doprint(expression))


def _conditions(exported: Any, inputs: Sequence[Any]) -> Iterator[str]:
    """What the capture took to be true of the lengths, besides that none is 0 or 1."""
    lengths = [length for x in tensors_in(inputs) for length in x.shape if not isinstance(length, int)]
    symbols = {symbol for length in lengths for symbol in _expression(length).free_symbols}
    for symbol, bounds in exported.range_constraints.items():
        if symbol in symbols:
            yield from [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower > 2)
            yield from [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper < 1 << 62)
    for shapes in {length.node.shape_env for length in lengths}:
        for guard in shapes.guards:
            if (expression := shapes.replace(guard.expr)).free_symbols:
                yield _source(expression)


def _storages(nodes: Any) -> set[Any]:
    name_of = pytorch("torch.multiprocessing.reductions").StorageWeakRef
    values = mapped(lambda node: getattr(node, "meta", {}).get("val"), nodes)
    return {name_of(x.untyped_storage()) for x in tensors_in(values)}


class _GraphReader:
    """Collects the instructions of a graph, with those of its no_grad blocks in their places."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.unsupported: dict[str, str] = {}  # and where each is first used

    def read(self, graph: Any, inputs: Sequence[Any], prefix: str, is_tracked: bool) -> Any:
        torch, given = pytorch(), iter(inputs)
        values: dict[Any, Any] = {}

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.fx.Node):
                return values[leaf]
            return dtype_of(leaf) if isinstance(leaf, torch.dtype) else leaf

        for node in graph.graph.nodes:
            args, kwargs = mapped(convert, node.args), mapped(convert, node.kwargs)
            name, result = getattr(node.target, "__name__", ""), f"{prefix}{node.name}"
            if node.op == "output":
                return args[0]
            if node.op != "call_function":
                values[node] = next(given) if node.op == "placeholder" else getattr(graph, node.target)
            elif name == "wrap_with_set_grad_enabled":
                values[node] = self.read(args[1], args[2:], f"{result}.", args[0])
            elif name == "wrap_with_autocast" and not args[2]:
                values[node] = self.read(args[4], args[5:], f"{result}.", is_tracked)
            elif name == "getitem" and not isinstance(args[0], Reference):
                values[node] = args[0][args[1]]
            elif name in _DROPOUTS and not (args[1] and args[2]):
                values[node] = args[0]
            else:
                values[node] = Reference(result)
                self._add(node, result, args, kwargs, is_tracked)

    def _add(self, node: Any, result: str, args: Sequence[Any], kwargs: dict[str, Any], is_tracked: bool) -> None:
        path, kind = [("", "the module"), *node.meta.get("nn_module_stack", {}).values()][-1]
        place = f"in {path} ({kind.rpartition('.')[2]})" if path else "in the module's own forward"
        label = getattr(node.target, "__name__", str(node.target))
        if (schema := getattr(node.target, "_schema", None)) is None:
            if label in SIZE_FUNCTIONS:
                return self.instructions.append(Instruction(result, label, list(args), True, False, False, place))
            self.unsupported.setdefault(label, place)
            return None
        name, _, overload = label.partition(".")
        if name in _IGNORED_OPERATORS:
            return None
        arguments = {
            "input" if each.name == "self" else each.name: (
                args[i] if i < len(args) else kwargs.get(each.name, each.default_value)
            )
            for i, each in enumerate(schema.arguments)
            if each.name not in _IGNORED_ARGUMENTS
        }
        for each in schema.arguments:  # a schema gives its default dtype as a number
            if each.name == "dtype" and isinstance(arguments["dtype"], int):
                arguments["dtype"] = dtype_of(node.meta["val"].dtype)
        out = arguments.pop("out", None)
        is_in_place = schema.is_mutable and out is None and name not in _RESHAPING_IN_PLACE
        name = _IN_PLACE.get(name, name.removesuffix("_")) if schema.is_mutable else name
        is_view = not is_in_place and out is None and bool(_storages(node) & _storages(node.args[:1]))
        is_tracked |= is_view and name in _CONVERSIONS
        for key in (f"{name}.{overload}", name) if schema.name.startswith("aten::") else ():
            with suppress(KeyError, TypeError):
                inspect.signature(RULES[key]).bind(**arguments)
                self.instructions.append(Instruction(result, key, arguments, is_tracked, is_in_place, is_view, place))
                if out is not None:
                    written = {"input": out, "src": Reference(result)}
                    self.instructions.append(Instruction(result, "copy", written, is_tracked, True, False, place))
                return None
        self.unsupported.setdefault(str(node.target), place)
        return None
