"""Checks and reads the labels that a metric is given. `kind` names the metric in an error."""

from locograd._base.chunks import as_axis
from locograd._base.dtypes import INT64
from locograd._base.errors import ShapeError
from locograd._functions.arranging.operands import required
from locograd._functions.elementwise import floor, isnan, where
from locograd._tensor.tensor import Tensor


def pair_up(output: Tensor, target: Tensor) -> bool:
    """Whether they have one shape, but for axes of length 1."""
    return [n for n in output.shape if n != 1] == [n for n in target.shape if n != 1]


def is_counted(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels != ignore_index) & ~isnan(labels)


def class_labels(kind: str, logits: Tensor, labels: Tensor, axis: int) -> Tensor:
    """The labels as class numbers, if they are probabilities."""
    if logits.ndim < 2 or logits.shape[axis := as_axis(axis, logits.ndim)] == 1:
        raise ShapeError(
            f"{kind}: scores {logits.shape} have no classes to choose among. For yes-or-no labels, "
            "pass threshold=0 with logits, or threshold=0.5 with probabilities"
        )
    if labels.shape == logits.shape:
        return labels.argmax(axis)
    if labels.shape != logits.shape[:axis] + logits.shape[axis + 1 :]:
        hint = "; pass axis=-1" * (labels.shape == logits.shape[:-1])
        raise ShapeError(f"{kind}: logits {logits.shape} and labels {labels.shape} do not belong together{hint}")
    return labels


def class_ids(kind: str, logits: Tensor, labels: Tensor, axis: int, ignore_index: int) -> Tensor:
    """Each label's class, or -1 if it is not counted. One that is no class raises when it is computed."""
    labels, classes = class_labels(kind, logits, labels, axis), logits.shape[axis]
    labels = labels if labels.dtype.kind == "f" else labels.astype(INT64)
    counted, is_class = is_counted(labels, ignore_index), (labels >= 0) & (labels < classes) & (floor(labels) == labels)
    ids = where(counted & is_class, labels, -1).astype(INT64)
    return required(ids, is_class | ~counted, f"{kind}: a label is none of the {classes} classes, nor ignore_index")


def yes_or_no(kind: str, labels: Tensor, ignore_index: int) -> Tensor:
    """1 for a label above a half, 0 for another, and -1 for one that is not counted."""
    counted = is_counted(labels, ignore_index)
    ids = where(counted, (labels > 0.5).astype("int8"), -1).astype("int8")
    is_valid = ~counted | ((labels >= -1) & (labels <= 1))
    return required(ids, is_valid, f"{kind}: a label is neither yes (1), no (0 or -1) nor ignore_index")
