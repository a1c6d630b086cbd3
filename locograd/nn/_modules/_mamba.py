"""Mamba-3 in its single-input form. Training uses matrix products over blocks of tokens; decoding, one at a time."""

from math import inf, log
from typing import Any, NamedTuple

from locograd import random
from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import clip, concatenate, cos, cumsum, exp, expm1, maximum, minimum, pad, sin, where
from locograd._functions.creation import arange, ones, zeros
from locograd._functions.elementwise import log as logarithm
from locograd._ops.movement.shape import broadcast
from locograd._ops.reductions.cumulative import scan
from locograd._ops.reductions.scan_rules import ScanRule
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes
from locograd.nn._module import Module
from locograd.nn._modules._embedding import Embedding
from locograd.nn._modules._linear import Linear
from locograd.nn._parameter import Parameter
from locograd.nn.functional._activation import sigmoid, silu, softplus
from locograd.nn.functional._normalisation import rms_norm

_BLOCK = 64  # tokens
_EPS = 1e-5
_LEAST_RATE = 1e-4


class _Tokens(NamedTuple):
    """The inputs of the recurrence for each token, as ``(batch, heads, length, ...)``."""

    gate: Tensor
    x: Tensor
    b: Tensor
    c: Tensor
    angle: Tensor  # the running sum, by which `b` and `c` have been turned
    log_decay: Tensor
    now: Tensor  # the weight of this token's outer product
    before: Tensor  # and that of the previous token's, before the decay


class Mamba3(Module):
    """A selective state-space layer on ``(batch, length, d_model)``, at a cost linear in the length. Not in PyTorch.

    Parameters
    ----------
    d_model : int
    d_state : int
        Each head's state is a matrix of `head_dim` by `d_state`.
    expand : int
        There are ``expand * d_model / head_dim`` heads.
    head_dim : int
    rope_fraction : float
        The share of the state that rotates, by angles that depend on the input.
    dt_min, dt_max : float
        The bounds of a token's time step.
    output_norm : bool
        Each head's output is RMS-normalised and scaled before its gate.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: int = 2,
        head_dim: int = 64,
        rope_fraction: float = 0.5,
        dt_min: float = 1e-3,
        dt_max: float = 0.1,
        output_norm: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        for name, size in {"d_model": d_model, "d_state": d_state, "expand": expand, "head_dim": head_dim}.items():
            as_sizes(f"Mamba3: {name}", size, 1)
        inner = expand * d_model
        if inner % head_dim:
            raise ArgumentError(f"Mamba3: a head_dim of {head_dim} does not divide expand * d_model, which is {inner}")
        if not 0 <= rope_fraction <= 1:
            raise ArgumentError(f"Mamba3: rope_fraction lies between 0 and 1, which {rope_fraction} does not")
        if not 0 < dt_min <= dt_max < inf:
            raise ArgumentError(f"Mamba3: dt_min and dt_max are positive and in order, unlike {dt_min} and {dt_max}")
        self.d_model, self.d_state, self.head_dim, self.dt_min, self.dt_max = d_model, d_state, head_dim, dt_min, dt_max
        self.n_heads, self._n_angles = inner // head_dim, int(d_state * rope_fraction / 2)

        heads = self.n_heads
        self._widths = (inner, inner, d_state, d_state, heads, heads, heads, self._n_angles)
        self.in_proj = Linear(d_model, sum(self._widths), bias=False, dtype=dtype)
        steps = exp(random.uniform(log(dt_min), log(dt_max), heads))
        self.dt_bias = Parameter(steps + logarithm(-expm1(-steps)), dtype=dtype)
        self.B_bias, self.C_bias = (Parameter(ones((heads, d_state)), dtype=dtype) for _ in range(2))
        self.skip = Parameter(zeros(heads), dtype=dtype)
        self.norm_weight = Parameter(ones(inner), dtype=dtype) if output_norm else None
        self.out_proj = Linear(inner, d_model, bias=False, dtype=dtype)

    def forward(self, x: Any) -> Tensor:
        x = Tensor(node_of(x))
        if x.ndim != 3 or x.shape[2] != self.d_model:
            raise ShapeError(f"Mamba3: input {x.shape} is not (batch, length, {self.d_model})")
        tokens = self._tokens(x, None)
        return self._output(tokens, _read_by_blocks(tokens) if x.size else tokens.x)

    def step(self, x: Any, state: Any = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Decode one token of ``(batch, d_model)``: returns its output, and the state to give with the next.

        The state is a tuple of tensors. In a long loop, keep it computed with ``lg.persist(*state)``.
        """
        x = Tensor(node_of(x))
        if x.ndim != 2 or x.shape[1] != self.d_model:
            raise ShapeError(f"Mamba3.step: input {x.shape} is not (batch, {self.d_model})")
        rests = [(self.head_dim, self.d_state), (1, self.head_dim), (1, self.d_state), (1, self._n_angles)]
        shapes = [(len(x), self.n_heads, *rest) for rest in rests]
        state = [zeros(shape, accumulator(self.skip.dtype)) for shape in shapes] if state is None else state
        if (given := [getattr(part, "shape", None) for part in state]) != shapes:
            raise ShapeError(f"Mamba3.step: the state has shapes {given} instead of {shapes}")
        h, last_x, last_b, angle = (Tensor(node_of(part)) for part in state)
        token = self._tokens(x[:, None], angle)
        h = exp(token.log_decay) * (h + token.before * last_x.mT * last_b) + token.now * token.x.mT * token.b
        return self._output(token, token.c @ h.mT)[:, 0], (h, token.x, token.b, token.angle)

    def _tokens(self, x: Tensor, first_angle: Tensor | None) -> _Tokens:
        projected, parts, start = self.in_proj(x).astype(accumulator(self.skip.dtype)), [], 0
        for width in self._widths:
            parts.append(projected[..., start : start + width])
            start += width
        gate, inner, b, c, dt, rate, trap, turn = parts

        def by_head(part: Tensor) -> Tensor:
            return part.reshape(*x.shape[:2], self.n_heads, part.shape[2] // self.n_heads).swapaxes(1, 2)

        step = clip(softplus(by_head(dt + self.dt_bias)), self.dt_min, self.dt_max)
        rate = by_head(where(rate >= 0, 1 + rate, 1 / (1 - minimum(rate, 0))))
        share, angle = sigmoid(by_head(trap)), cumsum(turn[:, None] * step, 2)
        angle = angle if first_angle is None else first_angle + angle
        cosine, sine = cos(angle), sin(angle)
        b, c = (
            _rotate(rms_norm(part, self.d_state, eps=_EPS)[:, None] + bias[:, None], cosine, sine)
            for part, bias in ((b, self.B_bias), (c, self.C_bias))
        )
        log_decay = -maximum(rate, _LEAST_RATE) * step
        return _Tokens(by_head(gate), by_head(inner), b, c, angle, log_decay, share * step, (1 - share) * step)

    def _output(self, tokens: _Tokens, read: Tensor) -> Tensor:
        y = read + self.skip[:, None, None] * tokens.x
        if self.norm_weight is not None:
            y = rms_norm(y, self.head_dim, eps=_EPS) * self.norm_weight.reshape(self.n_heads, 1, self.head_dim)
        y = (y * silu(tokens.gate)).swapaxes(1, 2)
        result: Tensor = self.out_proj(y.reshape(*y.shape[:2], self.n_heads * self.head_dim))
        return result

    def extra_repr(self) -> str:
        return f"{self.d_model}, d_state={self.d_state}, head_dim={self.head_dim}"


def _rotate(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """Rotate the first pairs of `x`. They come out de-interleaved, which changes no dot product of such vectors."""
    turning = 2 * cosine.shape[-1]
    if not turning:
        return x
    even, odd = x[..., 0:turning:2], x[..., 1:turning:2]
    return concatenate([even * cosine - odd * sine, even * sine + odd * cosine, x[..., turning:]], -1)


def _read_by_blocks(tokens: _Tokens) -> Tensor:
    """``h @ c`` for every token, with `h` only at the ends of blocks.

    A token's outer product enters at its own step and at the next. So it weighs `now` for that token, and `later`
    for all that follow.
    """
    batch, heads, length, width = tokens.x.shape
    count = -(-length // _BLOCK)
    size = -(-length // count)

    def blocks(x: Tensor) -> Tensor:
        x = x if count * size == length else pad(x, [(0, 0), (0, 0), (0, count * size - length), (0, 0)])
        return x.reshape(batch, heads, count, size, x.shape[3])

    later = tokens.now + pad(tokens.before[:, :, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)])
    x, b, c, now, later, log_decay = map(blocks, (tokens.x, tokens.b, tokens.c, tokens.now, later, tokens.log_decay))
    decayed = cumsum(log_decay, 3)
    lag = arange(size)[:, None] - arange(size)
    weights = exp(where(lag >= 0, decayed - decayed.mT, -inf)) * where(lag == 0, now.mT, later.mT)
    read = ((c @ b.mT) * weights) @ x
    if count > 1:
        whole = decayed[:, :, :, -1:]
        written = (x * (later * exp(whole - decayed))).mT @ b
        ends = Tensor(scan(ScanRule("linear", 2), written._node, broadcast(exp(whole)._node, written.shape)))
        starts = pad(ends[:, :, :-1], [(0, 0), (0, 0), (1, 0), (0, 0), (0, 0)])
        read = read + (c @ starts.mT) * exp(decayed)
    return read.reshape(batch, heads, count * size, width)[:, :, :length]


class EmpyrealmCore(Module):
    """An embedding with a residual `Mamba3`: ``(batch, length)`` ids to ``(batch, length, d_model)``. Not in PyTorch.

    The mixer is a `Mamba3`, which gets the `options`; here ``d_state=32, head_dim=16, output_norm=True`` by default.
    """

    def __init__(self, vocab: int, d_model: int, **options: Any) -> None:
        self.embed = Embedding(vocab, d_model, dtype=options.get("dtype"))
        self.mixer = Mamba3(d_model, **{"d_state": 32, "head_dim": 16, "output_norm": True, **options})

    def forward(self, ids: Any) -> Tensor:
        embedded = self.embed(ids)
        result: Tensor = embedded + self.mixer(embedded)
        return result

    def step(self, ids: Any, state: Any = None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`Mamba3.step`, for one integer of each row."""
        embedded = self.embed(ids)
        mixed, state = self.mixer.step(embedded, state)
        return embedded + mixed, state
