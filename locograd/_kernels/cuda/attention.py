"""Attention in a half type on a GPU, by cuDNN's flash attention.

cuDNN lets a NaN through a causal mask, and through a gradient's zeros. So a second kernel looks at each head's result,
and where that has a NaN computes the head again, slowly and by the op's own rules.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.cuda.cudnn import ALIGNMENT
from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, DType
from locograd._graph import Place
from locograd._kernels.cuda.compiler import declared, kernel_source, launch, steps_of
from locograd._kernels.cuda.expressions import INFINITY, loaded, stored
from locograd._kernels.cuda.products import add_term
from locograd._ops.linalg.matrices import FIRST, NEITHER, Gradients
from locograd._ops.nn.attention import Attention, AttentionBack, AttentionParams, empty_in_order_of

_FORWARD, _BACKWARD = ("q", "k", "v", "o"), ("q", "k", "v", "go", "gq", "gk", "gv")


def attend(op: Attention | AttentionBack, xp: CupyNamespace, place: Place, *operands: Array) -> Array | None:
    """For attention with neither a bias nor dropout. None if cuDNN is missing, or has no engine for these shapes."""
    params, is_back = op.params, isinstance(op, AttentionBack)
    if xp.thread.cudnn is None or not all(x.size for x in operands):
        return None
    q, k, v = (_as_heads(x) for x in params.split(operands[is_back:]))
    o, statistics = empty_in_order_of(xp, q, (*q.shape[:-1], v.shape[-1])), xp.empty((*q.shape[:-1], 1), FLOAT32)
    options: dict[str, Any] = {"attn_scale": params.scale, "diagonal_band_right_bound": 0 if params.causal else None}
    inputs = {"q": q, "k": k, "v": v}
    if not xp.run_cudnn("sdpa", inputs, [o, statistics][: 1 + is_back], False, generate_stats=is_back, **options):
        return None
    if not isinstance(op, AttentionBack):
        _recompute_nans(xp, params, [q, k, v, o])
        return o.reshape(place.shape)

    result, parts = op.allocate(xp, place, operands[1:])
    grad = _as_heads(operands[0])
    targets = [part if part.ndim == 4 and _is_aligned(part) else None for part in parts]
    grads = [xp.empty(x.shape, x.dtype) if own is None else own for own, x in zip(targets, (q, k, v), strict=True)]
    inputs |= {"o": o, "dO": grad, "stats": statistics}
    if not xp.run_cudnn("sdpa_backward", inputs, grads, False, use_deterministic_algorithm=True, **options):
        return None
    _recompute_nans(xp, params, [q, k, v, grad, *grads])
    for part, own in zip(parts, grads, strict=True):
        if part is not own:
            part[...] = own.reshape(part.shape)
    return result


def _as_heads(x: Array) -> Array:
    """[batch, heads, positions, features]"""
    x = x if x.ndim == 4 else x.reshape(prod(x.shape[:-3]), prod(x.shape[-3:-2]), *x.shape[-2:])
    return x if _is_aligned(x) else x.copy()


def _is_aligned(x: Array) -> bool:
    *outer, last = x.strides
    return last == x.dtype.itemsize and min(outer) > 0 and not any(n % ALIGNMENT for n in (x.data.ptr, *outer))


def _recompute_nans(xp: CupyNamespace, params: AttentionParams, arrays: Sequence[Array]) -> None:
    q, k, v = arrays[:3]
    source = _source(q.dtype, len(arrays) == len(_BACKWARD), params.causal)
    count = prod(q.shape[:2])
    numbers = [count, q.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]]
    numbers += [step for array in arrays for step in steps_of(array)[:3]]
    scratch = xp.empty((count, q.shape[2], 4), FLOAT32)
    launch(xp, source, count, (*arrays, scratch, np.float32(params.scale)), numbers)


@cache
def _source(dtype: DType, is_back: bool, causal: bool) -> str:
    """A block takes a head.

    For each query, `rows` has its peak, its sum of powers, whether it counts, and the mean gradient of its weights.
    """
    names = _BACKWARD if is_back else _FORWARD
    made = {"gq": ("queries", "depth"), "gk": ("keys", "depth"), "gv": ("keys", "width")}
    made = made if is_back else {"o": ("queries", "width")}

    def element(name: str, row: str, column: str = "e") -> str:
        return f"{name}[head / heads * {name}0 + head % heads * {name}1 + {row} * {name}2 + {column}]"

    def read(name: str, row: str, column: str = "e") -> str:
        return loaded(element(name, row, column), dtype)

    def each(name: str, length: str, first: str = "0", step: str = "1") -> str:
        return f"for (long long {name} = {first}; {name} < {length}; {name} += {step})"

    def total_of(loop: str, x: str, y: str, gradients: Gradients) -> str:
        return f"float total = 0; {loop} {{ const float x = {x}, y = {y}; {add_term('x', 'y', gradients)} }}"

    def dot(name: str, length: str, x: str, y: str, gradients: Gradients) -> str:
        body = total_of(each("f", length), read(x, "i", "f"), read(y, "j", "f"), gradients)
        return f"const auto {name} = [&](long long i, long long j) {{ {body} return total; }};"

    def fill(name: str, row: str, loop: str, x: str, y: str, gradients: Gradients, factor: str = "1") -> str:
        rows, columns = made[name]
        start = f"{each('at', f'{rows} * {columns}', 'threadIdx.x', 'blockDim.x')} {{"
        total = total_of(loop.replace("; ", "; !is_nan(total) && ", 1), x, y, gradients)
        store = f"{element(name, row)} = {stored(f'total * {factor}', dtype)};"
        is_sound = f"!is_nan({read(name, row)})"
        indices = f"const long long {row} = at / {columns}, e = at % {columns};"
        return f"{start} {indices} if ({is_sound}) continue; {total} {store} }}"

    over_keys = each("j", "(i < keys ? i + 1 : keys)" if causal else "keys")
    over_queries = each("i", "queries", "j" if causal else "0")
    lines = ["__shared__ int has_nan;", each("head", "count", "blockIdx.x", "gridDim.x") + " {", "__syncthreads();"]
    lines += ["if (threadIdx.x == 0) has_nan = 0;", "__syncthreads();", "bool found = false;"]
    for name, (rows, columns) in made.items():
        loops = (
            f"{each('i', rows, 'threadIdx.x / 32', 'blockDim.x / 32')} {each('e', columns, 'threadIdx.x % 32', '32')}"
        )
        lines.append(f"{loops} found |= is_nan({read(name, 'i')});")
    lines += [
        *("if (found) has_nan = 1;", "__syncthreads();", "if (!has_nan) continue;"),
        "float* const rows = scratch + head * queries * 4;",
        dot("product", "depth", "q", "k", NEITHER),
        "const auto weight = [&](long long i, long long j) {",
        "return rows[4 * i + 2] ? expf(product(i, j) * scale - rows[4 * i]) / rows[4 * i + 1] : 0.0f; };",
        dot("in_weight", "width", "go", "v", FIRST) if is_back else "",
        each("i", "queries", "threadIdx.x", "blockDim.x") + " {",
        f"float peak = -{INFINITY}, sum = 0;",
        f"{over_keys} {{ const float s = product(i, j) * scale; peak = s > peak || is_nan(s) ? s : peak; }}",
        f"peak = peak == -{INFINITY} ? 0 : peak;",
        f"{over_keys} sum += expf(product(i, j) * scale - peak);",
        f"rows[4 * i] = peak, rows[4 * i + 1] = sum < 1 ? 1 : sum, rows[4 * i + 2] = {int(not is_back)};",
    ]
    if is_back:  # a query that the loss left out may hold NaN
        lines.append(f"{each('e', 'width')} if ({read('go', 'i')} != 0) rows[4 * i + 2] = 1;")
        lines.append(f"sum = 0; {over_keys} sum += in_weight(i, j) * weight(i, j); rows[4 * i + 3] = sum;")
    lines += ["}", "__syncthreads();"]
    if is_back:
        in_score = "in_weight(i, j) * weight(i, j) - weight(i, j) * rows[4 * i + 3]"
        lines.append(fill("gq", "i", over_keys, in_score, read("k", "j"), FIRST, "scale"))
        lines.append(fill("gk", "j", over_queries, in_score, read("q", "i"), FIRST, "scale"))
        lines.append(fill("gv", "j", over_queries, "weight(i, j)", read("go", "i"), (causal, True)))
    else:
        lines.append(fill("o", "i", over_keys, "weight(i, j)", read("v", "j"), FIRST if causal else NEITHER))
    numbers = [
        "count",
        "heads",
        "queries",
        "keys",
        "depth",
        "width",
        *(f"{x}{axis}" for x in names for axis in range(3)),
    ]
    pointers = [f"unsigned short* {name}" for name in names]
    return kernel_source([*pointers, "float* scratch", "float scale", *declared(numbers)], [*lines, "}"])
