"""PyTorch's views and in-place operators, on tensors that are values: a write makes a new base, and views follow it."""

from collections.abc import Callable

from locograd import _functions as lg
from locograd._tensor.tensor import Tensor


class Variable:
    """A tensor of a PyTorch graph that has memory of its own."""

    def __init__(self, value: Tensor) -> None:
        self._value, self.is_written = value, False

    def read(self) -> Tensor:
        return self._value

    def write(self, value: Tensor, is_tracked: bool) -> None:
        """Autograd does not see a write that is not tracked, so the gradient still goes to the old value."""
        old = self._value
        if not is_tracked and old.requires_grad:
            value = value + lg.nan_to_num(old - old.detach(copy=True))
        self._value, self.is_written = value, True


class View(Variable):
    """One that shares the memory of `base`, from which `select` takes it."""

    def __init__(self, value: Tensor, base: Variable, select: Callable[[Tensor], Tensor], is_tracked: bool) -> None:
        super().__init__(value)
        self._base, self._select, self._is_tracked = base, select, is_tracked
        self._source = base.read()

    def read(self) -> Tensor:
        if (source := self._base.read()) is not self._source:
            self._source, self._value = source, self._select(source)
        return self._value

    def write(self, value: Tensor, is_tracked: bool) -> None:
        base, is_tracked = self._base.read(), is_tracked and self._is_tracked
        new = (base if is_tracked else base.detach(copy=True)).reshape(-1).copy()
        new[self._select(lg.arange(base.size).reshape(base.shape))] = value
        self._base.write(new.reshape(base.shape).rechunk(base.chunks), is_tracked)
        if is_tracked:  # often the base is not read again, and then nothing is scattered
            self._source, self._value = self._base.read(), value
