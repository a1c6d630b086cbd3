"""The part of cuDNN's front end that locograd calls. NumPy computes, and lets NaN spread as cuDNN does."""

import re
from types import SimpleNamespace

import cudnn as real
import numpy as np

from locograd._base.dtypes import bfloat16
from tests.gpu.stand_in.cublas import to_tf32
from tests.gpu.stand_in.device import COUNTS, launch, view_of

data_type, heur_mode, numerical_note = real.data_type, real.heur_mode, real.numerical_note
cudnnGraphNotSupportedError = real.cudnnGraphNotSupportedError
_DTYPES = {"HALF": "float16", "BFLOAT16": bfloat16, "FLOAT": "float32", "DOUBLE": "float64"}


def create_handle():
    return SimpleNamespace(stream=0)


def destroy_handle(handle):
    pass


def set_stream(handle, stream):
    handle.stream = stream


def _check_names(function, names):
    """The docstring of a compiled function has the signature of each overload."""
    overloads = re.findall(rf"{function.__name__}\((.*)\) ->", function.__doc__)
    assert any({*names} <= {*re.findall(r"(\w+): ", each)} for each in overloads), (function.__name__, names)


class _Tensor:
    def __init__(self, **settings):
        self.settings = settings

    def __getattr__(self, name):
        assert name.startswith("set_") and hasattr(real.tensor, name)
        return lambda value: self.settings.update({name.removeprefix("set_"): value}) or self

    @property
    def dtype(self):
        return np.dtype(_DTYPES[self.settings["data_type"].name])

    def at(self, pointers):
        pointer = pointers[self.settings["uid"]]
        assert pointer % 16 == 0, "cuDNN takes arrays to be aligned"
        return view_of(pointer, self.settings["dim"], self.settings["stride"], self.dtype)


class pygraph:
    def __init__(self, **options):
        _check_names(real.pygraph.__init__, options)
        self._steps = ["validate", "build_operation_graph", "create_execution_plans", "deselect_numeric_notes"]
        self._steps += ["check_support", "build_plans"]

    def tensor(self, dim, stride, data_type, uid):
        return _Tensor(dim=dim, stride=stride, data_type=data_type, uid=uid)

    def __getattr__(self, name):
        method = getattr(real.pygraph, name)

        def add_operation(**arguments):
            _check_names(method, arguments)
            self.name, self.inputs = name, [x for x in arguments.values() if isinstance(x, _Tensor)]
            self.options = {name: x for name, x in arguments.items() if not isinstance(x, _Tensor)}
            count = 3 if name == "sdpa_backward" else 1 + self.options.get("generate_stats", 0)
            self.outputs = [_Tensor() for _ in range(count)]
            return [*self.outputs, None][: max(count, 2)] if name.startswith("sdpa") else self.outputs[0]

        def take_step(*arguments):
            assert self._steps.pop(0) == name
            if name == "deselect_numeric_notes":
                assert numerical_note.NONDETERMINISTIC in arguments[0]
                self.tf32 = self.inputs[0].dtype == "float32" and numerical_note.TENSOR_CORE not in arguments[0]
            if name == "check_support" and not self._is_supported():
                raise cudnnGraphNotSupportedError("no engine")

        return take_step if name in self._steps else add_operation

    def _is_supported(self):
        first = self.inputs[0]
        if self.name.startswith("conv"):
            assert min(*self.options["pre_padding"], *self.options["post_padding"]) >= 0
            assert all(x.settings["stride"][1] == 1 for x in (*self.inputs, *self.outputs)), "channels must be last"
            return self.outputs[0].dtype == first.dtype
        vectors = [x for x in (*self.inputs, *self.outputs) if x.dtype == first.dtype]
        assert all(len(x.settings["dim"]) == 4 and x.settings["stride"][3] == 1 for x in vectors)
        return first.dtype.itemsize == 2 and not any(x.settings["dim"][3] % 8 for x in vectors)

    def get_workspace_size(self):
        return 0

    def execute(self, pointers, workspace, handle):
        assert not self._steps
        inputs, outputs = ([x.at(pointers) for x in some] for some in (self.inputs, self.outputs))

        @np.errstate(all="ignore")
        def run():
            wide = [(to_tf32(x) if self.tf32 else x).astype(float) for x in inputs]
            if self.name.startswith("conv"):
                results = [_convolve(self.name, *wide, outputs[0].shape, **self.options)]
            else:
                results = _attend(*wide, **self.options)
            for output, result in zip(outputs, results, strict=False):
                output[...] = result

        COUNTS[f"cudnn {self.name}"] += 1
        launch(run, stream=handle.stream)


def _convolve(name, a, b, shape, pre_padding, post_padding, stride, dilation):
    made = np.zeros(shape)
    images, weight, result = {"conv_fprop": (a, b, made), "conv_dgrad": (made, b, a), "conv_wgrad": (a, made, b)}[name]
    padded = np.pad(images, [(0, 0), (0, 0), *zip(pre_padding, post_padding, strict=True)])
    axes = range(images.ndim - 2)
    sizes = [(padded.shape[2 + i] - (weight.shape[2 + i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in axes]
    assert sizes == list(result.shape[2:]), "the result's size does not follow from the padding"
    groups = images.shape[1] // weight.shape[1]
    x, y = (each.reshape(len(each), groups, -1, *each.shape[2:]) for each in (padded, result))
    w = weight.reshape(groups, -1, *weight.shape[1:])
    for tap in np.ndindex(weight.shape[2:]):
        seen = x[(..., *(slice(tap[i] * dilation[i], None, stride[i]) for i in axes))][..., *map(slice, sizes)]
        if name == "conv_fprop":
            y += np.einsum("ngc...,gkc->ngk...", seen, w[(..., *tap)])
        elif name == "conv_dgrad":
            seen += np.einsum("ngk...,gkc->ngc...", y, w[(..., *tap)])
        else:
            w[(..., *tap)] = np.einsum("ngkp,ngcp->gkc", *(z.reshape(*z.shape[:3], -1) for z in (y, seen)))
    inside = [slice(pre_padding[i], pre_padding[i] + shape[2 + i]) for i in axes]
    return padded[..., *inside] if name == "conv_dgrad" else made


def _attend(q, k, v, o=None, grad=None, statistics=None, *, attn_scale, diagonal_band_right_bound, **options):
    scores = q @ k.mT * attn_scale
    if diagonal_band_right_bound is not None:
        scores += np.triu(np.full(scores.shape[2:], -np.inf), diagonal_band_right_bound + 1)
    if grad is None:
        statistics = np.logaddexp.reduce(scores, -1, keepdims=True)
        return np.exp(scores - statistics) @ v, statistics
    assert options["use_deterministic_algorithm"]
    weights = np.exp(scores - statistics)
    in_scores = weights * (grad @ v.mT - (grad * o).sum(-1, keepdims=True)) * attn_scale
    return in_scores @ k, in_scores.mT @ q, weights.mT @ grad
