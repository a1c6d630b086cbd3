"""Averages of a model's weights over training (SWA and EMA), like those of `torch.optim.swa_utils`.

An average lives on the locales, chunked like its parameter.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import is_not
from typing import Any, ClassVar, TypeAlias

from locograd._autodiff.deferred import defer
from locograd._base.dtypes import BOOL, FLOAT64, HALVES, INEXACT, INT64, real_dtype
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.creation import tensor, zeros
from locograd._functions.elementwise import where
from locograd._graph import Node
from locograd._ops.layout import detach, layout_like, skip_aliases
from locograd._ops.math.elementwise import cast
from locograd._ops.math.half_precision import master_value
from locograd._ops.movement.shape import fill_with
from locograd._ops.sources import literal
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.placement import LocaleChoice
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._module import Module, UnmatchedKeys
from locograd.nn._modules._normalisation import _BatchNorm
from locograd.optim._optimizer import MASTER, wide_spec
from locograd.optim._update import Update
from locograd.optim.lr_scheduler._ramps import SWALR

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

_AvgFn: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
_MultiAvgFn: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Any], object]


@dataclass(frozen=True)
class _Average:
    """An `avg_fn`: the exponential moving average, or without a `decay` the plain mean."""

    decay: float | None

    def __post_init__(self) -> None:
        if self.decay is not None and not 0 <= self.decay <= 1:
            raise ArgumentError(f"decay lies in [0, 1], which {self.decay} does not")

    def __call__(self, averaged: Tensor, current: Tensor, num_averaged: Any) -> Tensor:
        share = 1 / (Tensor(node_of(num_averaged)) + 1) if self.decay is None else 1 - self.decay
        with no_grad():
            return _lerp(averaged, current, Tensor(node_of(share, FLOAT64)))


@dataclass(frozen=True)
class _MultiAverage:
    """A `multi_avg_fn`, which changes a list of averages in place."""

    average: _Average

    def __call__(self, averaged: Sequence[Tensor], current: Sequence[Tensor], num_averaged: Any) -> None:
        with no_grad():
            for own, other in zip(averaged, current, strict=True):
                own.copy_(self.average(own, other, num_averaged))


def get_ema_avg_fn(decay: float = 0.999) -> _AvgFn:
    """The `avg_fn` of an exponential moving average: ``decay * averaged + (1 - decay) * current``."""
    return _Average(float(decay))


def get_ema_multi_avg_fn(decay: float = 0.999) -> _MultiAvgFn:
    """The `multi_avg_fn` of an exponential moving average: ``decay * averaged + (1 - decay) * current``."""
    return _MultiAverage(_Average(float(decay)))


def get_swa_avg_fn() -> _AvgFn:
    """The `avg_fn` of the plain mean, which is `AveragedModel`'s default."""
    return _Average(None)


def get_swa_multi_avg_fn() -> _MultiAvgFn:
    """The `multi_avg_fn` of the plain mean, which is `AveragedModel`'s default."""
    return _MultiAverage(_Average(None))


def _lerp(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """Moves `share` of the way. What is equal stays exact, be it infinite or a large integer."""
    if start.dtype == BOOL:
        return end
    wide = wide_spec(start).dtype if start.dtype in INEXACT else FLOAT64
    a, b = start.astype(wide), end.astype(wide)
    return where(start == end, start, (a + share.astype(real_dtype(wide)) * (b - a)).astype(start.dtype))


@dataclass(frozen=True)
class _Averaging:
    """Updates all averages, as one node. Its inputs are the count, the share of the new values, and then the pairs."""

    is_mean: bool  # the share then comes from the count, which the client need not know
    shown_as: ClassVar[str] = "weight averaging"  # in a profile

    def __call__(self, *inputs: Node) -> list[Node]:
        count, share, *pairs = map(Tensor, inputs)
        share = 1 / (count + 1).astype(FLOAT64) if self.is_mean else share
        return [
            where(count == 0, current, _lerp(averaged, current, share))._node
            for averaged, current in zip(pairs[::2], pairs[1::2], strict=True)
        ]


class AveragedModel(Module):
    """A copy of `model`, in `module`, whose parameters are averages of those given to `update_parameters`.

    Unlike PyTorch's, it averages a tensor of a half type in float32, in one more buffer.

    Parameters
    ----------
    model : nn.Module
    device : Locale or list of Locale, optional
        Where to pin the copy.
    avg_fn : callable, optional
        ``avg_fn(averaged, current, num_averaged)`` gives a tensor's next average. By default it is the plain mean.
    multi_avg_fn : callable, optional
        Instead of `avg_fn`, one that takes two lists of tensors, and changes those of the first in place.
    use_buffers : bool
        Whether buffers are averaged too. Otherwise each update copies them.

    Examples
    --------
    >>> model = lg.nn.Linear(1, 1)
    >>> averaged = lg.optim.swa_utils.AveragedModel(model)
    >>> for bias in (1.0, 2.0):
    ...     model.bias.data = lg.full(1, bias, "float32")
    ...     averaged.update_parameters(model)
    >>> averaged.module.bias.tolist()
    [1.5]
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: LocaleChoice = None,
        avg_fn: _AvgFn | None = None,
        multi_avg_fn: _MultiAvgFn | None = None,
        use_buffers: bool = False,
    ) -> None:
        _check_is_module("AveragedModel", model)
        if avg_fn is not None and multi_avg_fn is not None:
            raise ArgumentError("AveragedModel takes an avg_fn or a multi_avg_fn, not both")
        if isinstance(avg_fn, _MultiAverage) or isinstance(multi_avg_fn, _Average):
            raise ArgumentError("get_*_multi_avg_fn() goes in multi_avg_fn, and get_*_avg_fn() in avg_fn")
        for name, function in (("avg_fn", avg_fn), ("multi_avg_fn", multi_avg_fn)):
            if function is not None and not callable(function):
                raise UnsupportedTypeError(f"{name} is a function, not {function!r}; see get_ema_{name}")
        self.module = copy.deepcopy(model)
        if device is not None:
            self.module.to(device)
        self.register_buffer("n_averaged", zeros((), INT64))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers
        self._masters()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    @step_scope
    def update_parameters(self, model: Module) -> None:
        """Add the present values of `model` to the averages: all of them or, on an error, none. Nothing is fetched."""
        _check_is_module("update_parameters", model)
        averaged = _pairs("parameter", self.module.named_parameters(), model.named_parameters())
        copied = _pairs("buffer", self.module.named_buffers(), model.named_buffers())
        if self.use_buffers:
            averaged, copied = averaged | copied, {}
        if self._built_in_average():  # what has not changed since the copy goes on sharing the model's memory
            averaged = {own: node for own, node in averaged.items() if not _has_value(own, node)}
        values = {own: cast(node, own.dtype) for own, node in copied.items() if not _has_value(own, node)}
        # A buffer that the optimizer's step leaves waiting, such as a count, would need a longer plan each time.
        for own, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
            if (own in averaged or own in values) and not buffer._node.is_known:
                values[buffer] = buffer._node
        masters = {own: master for own, master in self._masters().items() if own in averaged}
        old = [
            master_value(detach(own._node), layout_like(masters[own]._node, wide_spec(own)))
            if own in masters
            else detach(own._node)
            for own in averaged
        ]
        with no_grad():
            new = self._next_averages(old, [cast(x, a.dtype) for x, a in zip(averaged.values(), old, strict=True)])
        for own, node in zip(averaged, new, strict=True):
            values[own] = own._fit(node)
            if own in masters:
                values[masters[own]] = layout_like(node, wide_spec(own))
        _compute_in_place(values | {self.n_averaged: (self.n_averaged + 1)._node})

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """As `Module.load_state_dict`. A state may lack the float32 averages of half types, as PyTorch's does."""
        masters = set(self._masters().values())
        blanks = {name: _blank(value) for name, value in self.named_buffers(recurse=False) if value in masters}
        return super().load_state_dict({**blanks, **state} if hasattr(state, "keys") else state, strict)

    def _built_in_average(self) -> _Average | None:
        if self.multi_avg_fn is not None:
            return self.multi_avg_fn.average if isinstance(self.multi_avg_fn, _MultiAverage) else None
        if self.avg_fn is not None:
            return self.avg_fn if isinstance(self.avg_fn, _Average) else None
        return _Average(None)

    def _next_averages(self, old: Sequence[Node], current: Sequence[Node]) -> Sequence[Node]:
        count = self.n_averaged.detach(copy=True)
        if average := self._built_in_average():
            pairs = (node for pair in zip(old, current, strict=True) for node in pair)
            inputs = [count._node, literal(1 - (average.decay or 0), FLOAT64), *pairs]
            return defer(_Averaging(average.decay is None), inputs, [node.spec for node in old])
        if not count.item():
            return current
        averages, others = list(map(Tensor, old)), list(map(Tensor, current))
        if self.avg_fn is not None:
            for own, other in zip(averages, others, strict=True):
                if (result := self.avg_fn(own, other, count)) is None:
                    raise ArgumentError("avg_fn must return the new average, but gave None")
                own.copy_(result)
        elif self.multi_avg_fn is not None and averages:
            given = list(averages)
            gives_new = self.multi_avg_fn(given, others, count) is not None or any(map(is_not, given, averages))
            if gives_new and all(own._node is node for own, node in zip(averages, old, strict=True)):
                raise ArgumentError("multi_avg_fn must change the averages in place, as average.copy_(new) does")
        return [own._node for own in averages]

    def _masters(self) -> dict[Tensor, Tensor]:
        """The float32 buffer of each averaged tensor of a half type, where small changes add up. Adds any missing."""
        masters = {}
        for number, own in enumerate((*self.module.parameters(), *(self.module.buffers() if self.use_buffers else ()))):
            if own.dtype in HALVES:
                if (name := f"{MASTER}_{number}") not in self._buffer_names:
                    self.register_buffer(name, _blank(own))
                    self._never_half = (*self._never_half, name)
                masters[own] = getattr(self, name)
        return masters


def update_bn(loader: Iterable[Any], model: Module, device: LocaleChoice = None) -> None:
    """Set the running statistics of `model`'s BatchNorm layers to their means over the batches of `loader`.

    A batch is an input, or a tuple or list that begins with one; a `device` is the locale to move it to.
    Every module ends in the mode that it had. On an error, the statistics stay as they were.
    """
    _check_is_module("update_bn", model)
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    if not momenta:
        return
    modes = {module: module.training for module in model.modules()}
    before = {buffer: buffer._node for buffer in model.buffers()}
    try:
        model.train()
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        if not _run_batches(loader, model, device):
            raise ArgumentError("update_bn got no batches; was the loader an iterator that is used up?")
    except BaseException:
        for buffer, node in before.items():
            buffer._node = node
        raise
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        for module, mode in modes.items():
            module.training = mode


@step_scope
def _run_batches(loader: Iterable[Any], model: Module, device: LocaleChoice) -> int:
    """Computes what each batch does to the buffers before it takes the next. Gives the number of batches."""
    count = 0
    for batch in loader:
        x = batch[0] if isinstance(batch, tuple | list) else batch
        before = {buffer: buffer._node for buffer in model.buffers()}
        with no_grad():
            model(x if device is None else tensor(x).to(device))
        _compute_in_place({each: each._node for each in model.buffers() if each._node is not before.get(each)})
        count += 1
    return count


def _compute_in_place(values: Mapping[Tensor, Node]) -> None:
    update = Update(values, ())
    update.wait()
    update.commit()


def _pairs(kind: str, own: Iterable[tuple[str, Tensor]], other: Iterable[tuple[str, Tensor]]) -> dict[Tensor, Node]:
    """For each of `own`, the value at the same position of `other`, in its layout."""
    own, other = list(own), list(other)
    if len(own) != len(other):
        raise ArgumentError(f"update_parameters: the model has {len(other)} {kind}s, and its average {len(own)}")
    pairs = {}
    for (_, average), (name, value) in zip(own, other, strict=True):
        if value.shape != average.shape:
            raise ShapeError(f"update_parameters: {name} has shape {value.shape}, and its average {average.shape}")
        pairs[average] = layout_like(detach(value._node), average._node.spec)
    return pairs


def _has_value(own: Tensor, node: Node) -> bool:
    return skip_aliases(own._node) is skip_aliases(node)


def _blank(own: Tensor) -> Tensor:
    """A master copy that `master_value` passes over, in favour of the tensor itself."""
    return Tensor(fill_with(0, wide_spec(own)))


def _check_is_module(user: str, model: Any) -> None:
    if not isinstance(model, Module):
        raise UnsupportedTypeError(f"{user} takes a locograd module, not a {type(model).__name__}")
