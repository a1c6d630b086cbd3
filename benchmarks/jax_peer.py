"""JAX's training steps for mlp, cnn and gpt, each compiled whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import Round
from benchmarks.models import BLOCKS, CHECKED, HEADS, Workload

Weights = dict[str, Any]


def _linear(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}weight"] + weights[f"{name}bias"]


def _mlp(weights: Weights, x: Any) -> Any:
    for name in ("0.", "2."):
        x = jax.nn.relu(_linear(weights, name, x))
    return _linear(weights, "4.", x)


def _cnn(weights: Weights, x: Any) -> Any:
    x = x.transpose(0, 2, 3, 1)
    for name in ("0.", "3."):
        x = jax.lax.conv_general_dilated(
            x, weights[f"{name}weight"], (1, 1), "SAME", None, None, ("NHWC", "WHIO", "NHWC")
        )
        batch, size, _, channels = x.shape
        x = x.reshape(batch, size // 2, 2, size // 2, 2, channels).max((2, 4))
        x = jax.nn.relu(x + weights[f"{name}bias"])
    return _linear(weights, "9.", jax.nn.relu(_linear(weights, "7.", x.transpose(0, 3, 1, 2).reshape(len(x), -1))))


def _normalised(weights: Weights, name: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}weight"] + weights[f"{name}bias"]


def _gpt(weights: Weights, text: Any) -> Any:
    x = weights["tokens.weight"][text] + weights["positions.weight"]
    for block in (f"blocks.{number}." for number in range(BLOCKS)):
        parts = _linear(weights, f"{block}attention.in_proj_", _normalised(weights, f"{block}attention_norm.", x))
        heads = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(parts, 3, 2))
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x += _linear(weights, f"{block}attention.out_proj.", mixed)
        hidden = _linear(weights, f"{block}feed_forward.0.", _normalised(weights, f"{block}feed_forward_norm.", x))
        x += _linear(weights, f"{block}feed_forward.2.", jax.nn.gelu(hidden))
    return _linear(weights, "head.", _normalised(weights, "norm.", x))


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(model: Any, state: Any, count: int, inputs: Any, labels: Any) -> Any:
    def loss_of(weights: Weights) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(model(weights, inputs)), labels[..., None], -1).mean()

    def adamw(weight: Any, mean: Any, square: Any) -> Any:
        direction = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return weight * (1 - 1e-5) - 1e-3 * direction

    weights, means, squares = state
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
    squares = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new * new, squares, gradients)
    return (jax.tree.map(adamw, weights, means, squares), means, squares), loss


@contextmanager
def training(workload: Workload) -> Iterator[Round]:
    model = {"mlp": _mlp, "cnn": _cnn, "gpt": _gpt}[workload.name]
    tables = ("tokens.weight", "positions.weight")
    weights = {name: jnp.asarray(array if name in tables else array.T) for name, array in workload.weights().items()}
    state, count = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))), 0
    batches = [(jnp.asarray(inputs), jnp.asarray(labels, "int32")) for inputs, labels in workload.batches()]

    def one_round() -> list[float]:
        nonlocal state, count
        losses = []
        for batch in batches:
            count += 1
            state, loss = _step(model, state, count, *batch)
            losses.append(loss)
        return [float(loss) for loss in losses][:CHECKED]

    yield one_round
