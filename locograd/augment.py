"""Augmentations of a batch of images of shape (N, C, H, W), with the arguments of torchvision's transforms.

Each image gets its own draw from `lg.random`, which never depends on chunks. The results are lazy and differentiable.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from locograd import random
from locograd._base.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, integer_range
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import arange, argsort, clip, minimum, roll, take, take_along_axis, where
from locograd._functions.elementwise import exp, rint, sqrt
from locograd._ops.layout import with_layout
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_pair, check_choice, check_probability
from locograd.nn.functional import one_hot

__all__ = [
    "color_jitter",
    "cutmix",
    "mixup",
    "normalize",
    "random_crop",
    "random_erasing",
    "random_horizontal_flip",
    "random_rot90",
    "random_vertical_flip",
]

_LUMA = (0.2989, 0.587, 0.114)
_ERASING_ATTEMPTS = 10


def random_horizontal_flip(images: Any, p: float = 0.5) -> Tensor:
    """Mirror each image from left to right, with probability `p`.

    Examples
    --------
    >>> lg.augment.random_horizontal_flip(lg.arange(3).reshape(1, 1, 1, 3), p=1).tolist()
    [[[[2, 1, 0]]]]
    """
    x = _batch("random_horizontal_flip", images)
    return _like(x, where(_chosen("random_horizontal_flip", x, p), x[..., ::-1], x))


def random_vertical_flip(images: Any, p: float = 0.5) -> Tensor:
    """Mirror each image from top to bottom, with probability `p`."""
    x = _batch("random_vertical_flip", images)
    return _like(x, where(_chosen("random_vertical_flip", x, p), x[..., ::-1, :], x))


def random_rot90(images: Any) -> Tensor:
    """Rotate each square image by 0, 1, 2 or 3 quarter turns, all equally likely."""
    x = _batch("random_rot90", images)
    if x.shape[2] != x.shape[3]:
        raise ShapeError(f"random_rot90: images {x.shape} are not square, so a quarter turn would change their shape")
    turns = _below(x, 4)
    turned = where(turns % 2 == 1, x.swapaxes(2, 3)[..., ::-1, :], x)
    return _like(x, where(turns >= 2, turned[..., ::-1, ::-1], turned))


def random_crop(
    images: Any,
    size: int | Sequence[int],
    padding: int | Sequence[int] | None = None,
    pad_if_needed: bool = False,
    fill: float | Sequence[float] = 0,
    padding_mode: str = "constant",
) -> Tensor:
    """Pad each image, and cut a window out of it at a random place.

    Parameters
    ----------
    size : int or (height, width)
    padding : int, (left and right, top and bottom) or (left, top, right, bottom), optional
    pad_if_needed : bool, default False
        Pad both ends of an axis by as much as it is still shorter than `size`.
    fill : number, or one for each channel
        The value of constant padding.
    padding_mode : {"constant", "edge", "reflect", "symmetric"}
    """
    x = _batch("random_crop", images)
    check_choice("random_crop: padding_mode", padding_mode, ("constant", "edge", "reflect", "symmetric"))
    widths = np.atleast_1d(0 if padding is None else padding)
    if widths.shape not in ((1,), (2,), (4,)) or widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ArgumentError(f"random_crop: padding must be 1, 2 or 4 integers of at least 0, not {padding!r}")
    left, top, right, bottom = np.resize(widths, 4).tolist()
    (height, width), value = as_pair("random_crop: size", size), _pixel("random_crop: fill", fill, x)
    inside = []
    for axis, length, before, after in ((2, height, top, bottom), (3, width, left, right)):
        if (short := max(0, length - before - x.shape[axis] - after)) and not pad_if_needed:
            raise ShapeError(
                f"random_crop: size {size} is larger than images {np.shape(images)} with padding {padding}; "
                "pass pad_if_needed=True"
            )
        # Padding the positions, not the images, saves a copy of the batch. Those of constant padding are -1.
        mode: Any = padding_mode
        positions = np.pad(np.arange(1, x.shape[axis] + 1), (before + short, after + short), mode) - 1
        sources = take(positions, _below(x, len(positions) - length + 1) + _along(axis, length))
        x = take_along_axis(x, sources, axis)
        inside += [sources >= 0] if (positions < 0).any() else []
    for mask in inside:
        x = where(mask, x, value)
    return x


def color_jitter(
    images: Any,
    brightness: float | Sequence[float] | None = None,
    contrast: float | Sequence[float] | None = None,
    saturation: float | Sequence[float] | None = None,
    hue: float | Sequence[float] | None = None,
) -> Tensor:
    """Change each image's brightness, contrast, saturation and hue by random amounts, in a random order.

    Parameters
    ----------
    images : Tensor
        RGB or grey. Floats lie in [0, 1] and are clipped to that, so `normalize` comes afterwards.
    brightness, contrast, saturation : float or (min, max), optional
        The range of the factor. A number ``b`` means ``(max(0, 1 - b), 1 + b)``.
    hue : float or (min, max), optional
        The range of the shift, in turns of the colour wheel, within [-0.5, 0.5]. A number ``h`` means ``(-h, h)``.
    """
    x = _batch("color_jitter", images)
    if x.shape[1] not in (1, 3):
        raise ShapeError(f"color_jitter: images {x.shape} have {x.shape[1]} channels, not 1 or 3")
    if x.dtype not in FLOATS and x.dtype.kind != "u":
        raise UnsupportedTypeError(f"color_jitter takes unsigned integers, or floats in [0, 1], not {x.dtype}")
    given = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    ranges = {name: _jitter_range(name, value, 1, (0, math.inf)) for name, value in given.items()}
    ranges = {name: limits for name, limits in ranges.items() if limits != (1, 1)}
    shifts = _jitter_range("hue", hue, 0, (-0.5, 0.5))
    has_hue = shifts != (0, 0) and x.shape[1] == 3
    if not ranges and not has_hue:
        return x
    dtype, white = _working_dtype(x), 1 if x.dtype in FLOATS else integer_range(x.dtype)[1]
    y = x.astype(dtype) / white
    # The changes happen in the order of random times. Hue is costly, so it is computed once, between two passes.
    steps, hue_time = _jitter_steps(x, ranges, dtype), _uniform(x)
    for time, factor, kinds in steps:
        y = _blend(y, where(time < hue_time, factor, 1) if has_hue else factor, kinds)
    if has_hue:
        y = _shift_hue(y, _uniform(x, *shifts).astype(dtype))
        for time, factor, kinds in steps:
            y = _blend(y, where(time < hue_time, 1, factor), kinds)
    return _like(x, (y if x.dtype in FLOATS else rint(y * white)).astype(x.dtype))


def _jitter_range(name: str, value: Any, centre: float, bounds: tuple[float, float]) -> tuple[float, float]:
    if value is None or np.ndim(value) == 0:
        spread = value or 0
        value = (max(centre - spread, bounds[0]), centre + spread)
    return _range(f"color_jitter: {name}", value, *bounds)


def _jitter_steps(
    x: Tensor, ranges: dict[str, tuple[float, float]], dtype: DType
) -> list[tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """For each image's first, second and third change: its time, its factor, and whether it is of each kind."""
    if not ranges:
        return []
    times, (low, high) = _uniform(x, count=len(ranges)), np.array(list(ranges.values())).T[..., None, None]
    order = argsort(times, axis=1)
    factors = (_uniform(x, count=len(ranges)) * (high - low) + low).astype(dtype)
    times, factors = (take_along_axis(values, order, 1) for values in (times, factors))
    return [
        (times[:, i : i + 1], factors[:, i : i + 1], {name: order[:, i : i + 1] == j for j, name in enumerate(ranges)})
        for i in range(len(ranges))
    ]


def _blend(y: Tensor, factor: Tensor, kinds: dict[str, Tensor]) -> Tensor:
    """Moves away from black for brightness, from the mean grey for contrast, and from grey for saturation."""
    grey = y if y.shape[1] == 1 else (y * np.array(_LUMA, y.dtype)[:, None, None]).sum(1, keepdims=True)
    origin: Any = 0
    if "contrast" in kinds:
        origin = where(kinds["contrast"], grey.mean((2, 3), keepdims=True), origin)
    if "saturation" in kinds:
        origin = where(kinds["saturation"], grey, origin)
    return clip(factor * y + (1 - factor) * origin, 0, 1)


def _shift_hue(y: Tensor, turns: Tensor) -> Tensor:
    """Keeps the value and the chroma of HSV. The hue is in sixths of a turn."""
    red, green, blue = (y[:, i : i + 1] for i in range(3))
    value = y.max(1, keepdims=True)
    chroma = value - y.min(1, keepdims=True)
    scaled = where(value == red, green - blue, where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma))
    hue = scaled / where(chroma > 0, chroma, 1) + 6 * turns
    sector = (hue + np.array([5, 3, 1], y.dtype)[:, None, None]) % 6
    return value - chroma * clip(minimum(sector, 4 - sector), 0, 1)


def random_erasing(
    images: Any,
    p: float = 0.5,
    scale: Sequence[float] = (0.02, 0.33),
    ratio: Sequence[float] = (0.3, 3.3),
    value: float | Sequence[float] | str = 0,
) -> Tensor:
    """Overwrite a random rectangle of each image, with probability `p`. If ten tries do not fit, it is left as it is.

    Parameters
    ----------
    scale : (min, max)
        The range of the rectangle's share of the area.
    ratio : (min, max)
        The range of its height over its width, which is drawn on a logarithmic scale.
    value : number, one for each channel, or "random"
        The last is standard normal noise, for normalized images.
    """
    x = _batch("random_erasing", images)
    shares, ratios = _range("random_erasing: scale", scale, 0, 1), _range("random_erasing: ratio", ratio, 0, math.inf)
    if not ratios[0]:
        raise ArgumentError(f"random_erasing: ratio must be positive, not {ratio!r}")
    if isinstance(value, str):
        check_choice("random_erasing: value", value, ("random",))
        _require_floats("random_erasing with value='random'", x)
        filling = _like(x, random.normal(size=x.shape, dtype=x.dtype))
    else:
        filling = _pixel("random_erasing: value", value, x)
    area = _uniform(x, *shares, count=_ERASING_ATTEMPTS) * (x.shape[2] * x.shape[3])
    aspect = exp(_uniform(x, math.log(ratios[0]), math.log(ratios[1]), count=_ERASING_ATTEMPTS))
    heights, widths = rint(sqrt(area * aspect)).astype(INT64), rint(sqrt(area / aspect)).astype(INT64)
    fits = (heights < x.shape[2]) & (widths < x.shape[3])
    is_taken = fits & (fits.cumsum(1) == 1) & _chosen("random_erasing", x, p)
    height, width = ((sides * is_taken).sum(1, keepdims=True) for sides in (heights, widths))
    top, left = _below(x, x.shape[2] - height + 1), _below(x, x.shape[3] - width + 1)
    return _like(x, where(_box(x, top, top + height, left, left + width), filling, x))


def normalize(images: Any, mean: Any, std: Any) -> Tensor:
    """``(images - mean) / std``, with a number or one for each channel. The images are floats of shape (..., C, H, W).

    Examples
    --------
    >>> lg.augment.normalize(lg.ones((1, 2, 1, 1)), mean=[0.5, 0.0], std=0.25).flatten().tolist()
    [2.0, 4.0]
    """
    x = Tensor(node_of(images))
    _require_floats("normalize", x)
    if x.ndim < 3:
        raise ShapeError(f"normalize: images {x.shape} are not (..., channels, height, width)")
    if not isinstance(std, Tensor) and not np.all(std):
        raise ArgumentError(f"normalize: std must not be zero, but is {std}")
    dtype = _working_dtype(x)
    centre, spread = _per_channel("normalize: mean", mean, x, dtype), _per_channel("normalize: std", std, x, dtype)
    return ((x.astype(dtype) - centre) / spread).astype(x.dtype)


def mixup(images: Any, labels: Any, alpha: float = 1.0, num_classes: int | None = None) -> tuple[Tensor, Tensor]:
    """Blend each row, and its label, with a random other row of the batch. Its own share is from Beta(alpha, alpha).

    Parameters
    ----------
    images : Tensor
        Floats, of any shape after the first axis.
    labels : Tensor
        Class numbers of shape (N,), which need `num_classes`, or probabilities of shape (N, classes).

    Returns
    -------
    images, labels : Tensor
        The labels are probabilities, as `cross_entropy` takes them.
    """
    x = Tensor(node_of(images))
    _require_floats("mixup", x)
    targets = _probabilities("mixup", x, labels, num_classes)
    shares, partners = _shares("mixup", x, alpha), _partners(x)
    return _mix(x, partners, shares), _mix(targets, partners, shares)


def cutmix(images: Any, labels: Any, alpha: float = 1.0, num_classes: int | None = None) -> tuple[Tensor, Tensor]:
    """Paste into each image a rectangle of a random other one, and mix their labels by area. See `mixup`.

    The rectangle has a random centre, and leaves a share from Beta(alpha, alpha) before it is cut off at the edges.
    """
    x = _batch("cutmix", images)
    targets = _probabilities("cutmix", x, labels, num_classes)
    reach, partners, edges = sqrt(1 - _shares("cutmix", x, alpha)) / 2, _partners(x), []
    for length in x.shape[2:]:
        centre, half = _below(x, length), (reach * length).astype(INT64)
        edges += [clip(centre - half, 0, length), clip(centre + half, 0, length)]
    top, bottom, left, right = edges
    shares = 1 - (bottom - top) * (right - left) / (x.shape[2] * x.shape[3])
    return _like(x, where(_box(x, *edges), take(x, partners, 0), x)), _mix(targets, partners, shares)


def _probabilities(name: str, x: Tensor, labels: Any, num_classes: int | None) -> Tensor:
    y = Tensor(node_of(labels))
    if y.ndim not in (1, 2) or y.shape[:1] != x.shape[:1] or (y.ndim == 2 and num_classes not in (None, y.shape[1])):
        raise ShapeError(f"{name}: labels {y.shape} are not (N,) or (N, {num_classes or 'classes'}) for {x.shape}")
    if y.ndim == 1:
        if num_classes is None or num_classes < 1 or y.dtype.kind not in "iu":
            raise ArgumentError(
                f"{name}: labels of shape {y.shape} must be integers, and need a positive num_classes; "
                f"they are {y.dtype}, and it is {num_classes}"
            )
        y = one_hot(y, num_classes)
    return y if y.dtype in FLOATS else y.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _shares(name: str, x: Tensor, alpha: float) -> Tensor:
    if not 0 < alpha < math.inf:
        raise ArgumentError(f"{name}: alpha must be positive, not {alpha}")
    return _by_rows(x, random.beta(alpha, alpha, (len(x), 1, 1, 1)))


def _partners(x: Tensor) -> Tensor:
    """Each row's neighbour in a random cycle. Its neighbour in the batch would often be of its own class."""
    cycle = random.permutation(len(x))
    return _by_rows(x, take(roll(cycle, 1), argsort(cycle)))


def _mix(x: Tensor, partners: Tensor, shares: Tensor) -> Tensor:
    own = shares.reshape(len(x), *(1,) * (x.ndim - 1)).astype(_working_dtype(x))
    return _like(x, (own * x + (1 - own) * take(x, partners, 0)).astype(x.dtype))


def _batch(name: str, images: Any) -> Tensor:
    x = Tensor(node_of(images))
    if x.ndim != 4:
        raise ShapeError(f"{name}: images {x.shape} are not (batch, channels, height, width); add the missing axis")
    return x


def _require_floats(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATS:
        raise UnsupportedTypeError(f"{name} takes floats, not {x.dtype}; convert as in images.astype('float32') / 255")


def _working_dtype(x: Tensor) -> DType:
    return FLOAT64 if x.dtype.itemsize > (4 if x.dtype in FLOATS else 2) else FLOAT32


def _range(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    if np.shape(value) != (2,) or not least <= value[0] <= value[1] <= most or math.isinf(value[1]):
        raise ArgumentError(f"{name} must give a range (min, max) within [{least}, {most}], not {value!r}")
    return float(value[0]), float(value[1])


def _per_channel(name: str, value: Any, x: Tensor, dtype: DType) -> Tensor:
    values = Tensor(node_of(value, dtype))
    if values.size not in (1, x.shape[-3]):
        raise ShapeError(f"{name} has {values.size} values, but images {x.shape} have {x.shape[-3]} channels")
    return values.reshape(-1, 1, 1)


def _pixel(name: str, value: Any, x: Tensor) -> Tensor:
    if x.dtype.kind in "biu" and not isinstance(value, Tensor):
        (least, most), given = integer_range(x.dtype), np.asarray(value)
        if not np.all((given >= least) & (given <= most) & (given % 1 == 0)):
            raise ArgumentError(f"{name} is {value!r}, which images of {x.dtype} cannot hold")
    return _per_channel(name, value, x, x.dtype)


def _like(x: Tensor, result: Tensor) -> Tensor:
    """In the chunks of `x`, which mirrored or swapped axes would split further."""
    return Tensor(with_layout(result._node, x.chunks, x._node.spec.locales))


def _by_rows(x: Tensor, draws: Tensor) -> Tensor:
    """Puts each row's draws where that row of `x` is."""
    chunks = (x.chunks[0], *((length,) for length in draws.shape[1:]))
    return Tensor(with_layout(draws._node, chunks, x._node.spec.locales))


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, count: int = 1) -> Tensor:
    """Of shape (N, count, 1, 1)."""
    return _by_rows(x, random.uniform(low, high, (len(x), count, 1, 1)))


def _below(x: Tensor, stop: int | Tensor) -> Tensor:
    return (_uniform(x) * stop).astype(INT64)


def _chosen(name: str, x: Tensor, p: float) -> Tensor:
    check_probability(f"{name}: p", p)
    return _uniform(x) < p


def _along(axis: int, length: int) -> Tensor:
    return arange(length).reshape(-1, *(1,) * (3 - axis))


def _box(x: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = _along(2, x.shape[2]), _along(3, x.shape[3])
    return ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
