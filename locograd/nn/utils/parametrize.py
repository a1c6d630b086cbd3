"""Parameters that are functions of other parameters, like `torch.nn.utils.parametrize`."""

from typing import Any, TypeVar

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._module import Module
from locograd.nn._modules._containers import ModuleDict, ModuleList
from locograd.nn._parameter import Parameter
from locograd.nn.utils._computed import Formula, add_formula, formula_of, parameter_like, parameter_of, remove_formula

__all__ = ["is_parametrized", "register_parametrization", "remove_parametrizations"]

_Module = TypeVar("_Module", bound=Module)


class ParametrizationList(ModuleList):
    """The modules that give one tensor in turn, from ``original``, or from ``original0``, ``original1`` and so on."""

    def _originals(self) -> list[Parameter]:
        return list(self.parameters(recurse=False))

    def forward(self) -> Any:
        first, *others = self
        value = first(*self._originals())
        for module in others:
            value = module(value)
        return value

    def right_inverse(self, value: Any) -> None:
        """Set the originals so that they give `value`."""
        with no_grad():
            for module in reversed(list(self)):
                if not hasattr(module, "right_inverse"):
                    raise UnsupportedTypeError(f"{type(module).__name__} needs a right_inverse for this assignment")
                value = module.right_inverse(value)
            for original, part in zip(self._originals(), [value] if isinstance(value, Tensor) else value, strict=True):
                original.copy_(part)


class _Parametrized(Formula):
    def value(self, module: Any, name: str, is_called: bool) -> Tensor:
        value: Tensor = module.parametrizations[name]()
        return value

    def assign(self, module: Any, name: str, value: Any) -> None:
        module.parametrizations[name].right_inverse(Tensor(node_of(value)))


def register_parametrization(
    module: _Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> _Module:
    """From now on, compute the parameter `tensor_name` of `module` as ``parametrization(original)``.

    The original is ``module.parametrizations[tensor_name].original``. If `parametrization` has a method
    ``right_inverse``, that gives the original, or a tuple of them, from the present value. Unless `unsafe`, the
    tensor must keep its shape and dtype.
    """
    owner: Any = module
    if is_first := not is_parametrized(module, tensor_name):
        old: Tensor = parameter_of("register_parametrization", module, tensor_name)
    else:
        old = getattr(module, tensor_name)
    chain = ParametrizationList([parametrization.train(module.training)])
    with no_grad():
        originals = getattr(parametrization, "right_inverse", lambda x: x)(old) if is_first else old
        parts = [originals] if isinstance(originals, Tensor) else list(originals)
        if not unsafe and ((new := parametrization(*parts)).shape, new.dtype) != (old.shape, old.dtype):
            raise ArgumentError(
                f"a parametrization turns {tensor_name}, {old.dtype} of shape {old.shape}, into {new.dtype} of shape "
                f"{new.shape}; if that is meant, pass unsafe=True"
            )
    if not is_first:
        owner.parametrizations[tensor_name].append(parametrization)
        return module
    if isinstance(originals, Tensor):  # it stays the same parameter, for an optimizer that has it
        if originals is not old:
            old.data = originals
        chain.original = old
    else:
        for number, part in enumerate(parts):
            chain.register_parameter(f"original{number}", parameter_like(part, old))
    if not is_parametrized(module):
        owner.parametrizations = ModuleDict()
    owner.parametrizations[tensor_name] = chain
    chain.training = owner.parametrizations.training = module.training
    add_formula(module, tensor_name, _Parametrized())
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of `module`, or without a name any of them, has a parametrization."""
    names = vars(module).get("parametrizations", ()) if tensor_name is None else [tensor_name]
    return any(isinstance(formula_of(module, name), _Parametrized) for name in names)


def remove_parametrizations(module: _Module, tensor_name: str, leave_parametrized: bool = True) -> _Module:
    """Make the tensor a plain parameter again: with its present value, or unless `leave_parametrized` its original."""
    if not is_parametrized(module, tensor_name):
        raise ArgumentError(f"{tensor_name} of this {type(module).__name__} has no parametrization")
    owner: Any = module
    chain = owner.parametrizations[tensor_name]
    if hasattr(chain, "original"):
        parameter = chain.original
        if leave_parametrized:
            parameter.data = chain().detach()
    elif leave_parametrized:
        parameter = parameter_like(chain(), chain.original0)
    else:
        raise ArgumentError(f"{tensor_name} has several originals, so it cannot go back to one: leave it parametrized")
    remove_formula(module, tensor_name, parameter)
    del owner.parametrizations[tensor_name]
    if not owner.parametrizations:
        del owner.parametrizations
    return module
