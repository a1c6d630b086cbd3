"""An operator's view of its network's parameters."""

from dataclasses import dataclass

from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT32, DType
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import full
from locograd._tensor.tensor import Tensor
from locograd.nn import Module, Parameter
from locograd.nn._layer import uniform_parameter


@dataclass
class Parameters:
    """Gives one operator its parameters by index, and adds each to the network the first time it is asked for."""

    network: Module
    operator: str
    names: list[str]  # those that the description gives
    freezes: bool
    training: bool

    def get(
        self,
        index: int,
        shape: Shape,
        *,
        fan_in: int = 0,
        fill: float = 0,
        trained: bool = True,
        dtype: DType = FLOAT32,
    ) -> Tensor:
        """The operator's parameter `index`. It starts at random if it has a `fan_in`, and otherwise as `fill`."""
        network, name = self.network, self.names[index] if index < len(self.names) else f"{self.operator}.{index}"
        if not hasattr(network, name):
            value = uniform_parameter(shape, fan_in) if fan_in else full(shape, fill, dtype, chunks=-1)
            if trained:
                network.register_parameter(name, Parameter(value, dtype=dtype))
            else:
                network.register_buffer(name, value)
        parameter = getattr(network, name)
        if not isinstance(parameter, Tensor):
            raise ArgumentError(f"a parameter cannot be called {name!r}, since modules use that name")
        if parameter.shape != shape:
            raise ShapeError(f"its inputs need a parameter of shape {shape}, but {name} has shape {parameter.shape}")
        if self.freezes:
            parameter.requires_grad = False
        return parameter
