"""Negative log-likelihoods of counts, of real values, and of sequences that are not aligned with their labels."""

import math
from typing import Any

from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.operands import as_integers, required
from locograd._functions.creation import arange, full_like
from locograd._functions.dispatch.labels import by_label, positional, same_shape
from locograd._functions.elementwise import exp, log, logaddexp, maximum, square, where
from locograd._functions.gather import take, take_along_axis
from locograd._functions.padding import pad
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.control_flow import scan
from locograd.nn._arguments import as_number, check_choice, to_working_dtype
from locograd.nn.functional._loss import broadcast_option, reduce_losses, same_shape_operands

_IMPOSSIBLE = -1e30  # stands for the logarithm of zero, whose sums would have NaN for a gradient


@by_label(same_shape)
def poisson_nll_loss(
    input: Any, target: Any, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
) -> Tensor:
    """``rate - target * log(rate)``, where `input` is the rate or, with `log_input`, its logarithm.

    `full` adds Stirling's estimate of ``log(target!)`` for targets above one.
    """
    x, y, dtype = same_shape_operands("poisson_nll_loss", input, target)
    losses = exp(x) - y * x if log_input else x - y * log(x + as_number(eps, x.dtype))
    if full:
        count = where(y > 1, y, 1)
        losses = losses + where(y > 1, count * log(count) - count + 0.5 * log(2 * math.pi * count), 0)
    return reduce_losses(losses, reduction).astype(dtype)


@by_label(same_shape)
def gaussian_nll_loss(
    input: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """``(log(var) + (input - target) ** 2 / var) / 2``; `full` adds the constant ``log(2 * pi) / 2``.

    `var` broadcasts to the input, or lacks only its last axis. Below `eps` it counts as `eps`, yet has a gradient.
    """
    name = "gaussian_nll_loss"
    x, y, dtype = same_shape_operands(name, input, target)
    variance = Tensor(node_of(var, x.dtype))
    if x.ndim and variance.shape == x.shape[:-1]:
        variance = variance[..., None]
    variance = broadcast_option(name, "var", required(variance, ~(variance < 0), f"{name}: var is negative"), x)
    least = as_number(eps, x.dtype)
    variance = where(variance < least, variance - variance.detach() + least, variance)
    losses = 0.5 * (log(variance) + square(x - y) / variance)
    return reduce_losses(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction).astype(dtype)


@by_label(positional)
def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Connectionist temporal classification: minus the log of the total probability of all alignments of the labels.

    The gradient is that of this value. PyTorch's is that only once it has passed back through a `log_softmax`.

    Parameters
    ----------
    log_probs : Tensor
        Of shape ``(time, batch, classes)``, or ``(time, classes)``.
    targets : Tensor
        A padded row of labels for each sequence; or all labels in one vector, and then the largest of
        `target_lengths` is computed at once.
    input_lengths, target_lengths : array_like of int
        One for each sequence.
    blank : int
    reduction : {"mean", "sum", "none"}
        A mean first divides each loss by its number of labels.
    zero_infinity : bool
        Labels that no alignment gives have a loss of zero, not infinity. They add no gradient either way.
    """
    name = "ctc_loss"
    check_choice(f"{name}: reduction", reduction, ("mean", "sum", "none"))
    x, dtype = to_working_dtype(log_probs)
    labels, steps, lengths = (as_integers(name, value) for value in (targets, input_lengths, target_lengths))
    batched = x.ndim == 3
    if x.ndim == 2:
        x, labels, steps, lengths = x[:, None], labels.reshape(1, labels.size), steps.ravel(), lengths.ravel()
    if (
        x.ndim != 3
        or not len(x)
        or not steps.shape == lengths.shape == x.shape[1:2]
        or labels.ndim not in (1, 2)
        or (labels.ndim == 2 and len(labels) != x.shape[1])
    ):
        raise ShapeError(
            f"{name}: log_probs {x.shape}, targets {labels.shape} and lengths {steps.shape} and {lengths.shape} are "
            "not (time, batch, classes), (batch, labels) or (labels,), and (batch,) twice"
        )
    time, _, classes = x.shape
    if not 0 <= blank < classes:
        raise ArgumentError(f"{name}: blank {blank} is not one of the {classes} classes")
    steps = required(steps, (steps >= 0) & (steps <= time), f"{name}: an input length is not between 0 and {time}")
    most = labels.shape[-1]
    lengths = required(
        lengths, (lengths >= 0) & (lengths <= most), f"{name}: a target length is not between 0 and {most}"
    )
    if labels.ndim == 1:
        lengths = required(
            lengths, lengths.sum() == most, f"{name}: target_lengths do not add up to the {most} targets"
        )
        starts = lengths.cumsum() - lengths
        labels = take(labels, starts[:, None] + arange(int(lengths.max(initial=0)), chunks=-1), mode="clip")

    likelihoods = _alignment_sums(x, _with_blanks(labels, lengths, blank, classes), steps, lengths)
    losses = where(likelihoods < _IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, -likelihoods)
    if reduction == "mean":
        losses = losses / maximum(lengths, 1).astype(x.dtype)
    return reduce_losses(losses if batched else losses[0], reduction).astype(dtype)


def _with_blanks(labels: Tensor, lengths: Tensor, blank: int, classes: int) -> Tensor:
    """The states of an alignment: each row's labels, with blanks around and between them, and in place of padding."""
    position = arange(2 * labels.shape[1] + 1, chunks=-1)
    is_label = (position % 2 == 1) & (position // 2 < lengths[:, None])
    states = where(is_label, take(pad(labels, [(0, 0), (0, 1)]), position // 2, 1), blank)
    is_valid = ~is_label | ((states >= 0) & (states < classes) & (states != blank))
    return required(states, is_valid, f"ctc_loss: a target is the blank, {blank}, or not one of the {classes} classes")


def _alignment_sums(x: Tensor, states: Tensor, steps: Tensor, lengths: Tensor) -> Tensor:
    """The forward algorithm: for each row, the log of the total probability of its alignments."""

    def shifted(rows: Tensor, by: int, fill: float) -> Tensor:
        return pad(rows, [(0, 0), (by, 0)], constant_values=fill)[:, :-by]

    def advance(sums: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, is_running = now
        skipping = where(may_skip, shifted(sums, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arriving = logaddexp(logaddexp(sums, shifted(sums, 1, _IMPOSSIBLE)), skipping) + emitted
        return where(is_running, where(arriving < _IMPOSSIBLE, _IMPOSSIBLE, arriving), sums), None

    states = states.rechunk((x.chunks[1], -1))
    may_skip = states != shifted(states, 2, -1)  # never from one blank to the next, nor between equal labels
    running = (arange(len(x))[:, None] < steps)[..., None]
    emissions = where(running, take_along_axis(x, states[None], 2), 0)
    position = arange(states.shape[1], chunks=-1)
    first = where(position == 0, 0, full_like(states, _IMPOSSIBLE, dtype=x.dtype))
    sums, _ = scan(advance, first, (emissions, running))
    after_label, on_label = (where(position == 2 * lengths[:, None] - back, sums, 0).sum(1) for back in (0, 1))
    return logaddexp(after_label, where(lengths > 0, on_label, _IMPOSSIBLE))
