"""Inputs at the corners of ONNX's operators and of exported functions."""

import numpy as np
from onnx import TensorProto

import locograd as lg
from tests.onnx.graphs import model_from

NEAR_ZERO = np.array([1e-8, -1e-8, 1e-30, 3e-5, 0, 0.3, -0.9, -1, 1, -50, 80, 1e30, np.inf, -np.inf, np.nan])
PRECISE = {
    "expm1": np.expm1,
    "log1p": np.log1p,
    "hypot": lambda x: np.hypot(x, 2 * x),
    "logaddexp": lambda x: np.logaddexp(x, 0),
}


class Applying(lg.nn.Module):
    def __init__(self, function):
        self.forward = function


def with_bfloat16_weights(**data):
    model = model_from("(float[3] x) => (float[3] y) { wide = Cast <to = 1> (w) y = Mul (x, wide) }")
    model.graph.initializer.add(name="w", data_type=TensorProto.BFLOAT16, dims=[3], **data)
    return model, np.ones(3, "float32"), np.float32([1, 2, -0.5])


def corner_cases():
    """By name: a model, its input and its output."""
    bits = np.array([1, 2, -0.5], lg.bfloat16).view("uint16")
    power = "({0}[7] x) => ({0}[7] y) {{ y = Pow (x, power) }}"
    bases, powers, results = [2, 1, -1, -1, -3, 5, 3], [-1, -2, -1, -2, -1, 0, 4], [0, 1, -1, 1, 0, 1, 81]
    return {
        "bfloat16 as bytes": with_bfloat16_weights(raw_data=bits.tobytes()),
        "bfloat16 as a list": with_bfloat16_weights(int32_data=bits.tolist()),
        "squeeze with empty axes": (
            model_from("(float[1, 3, 1] x) => (float[] y) { y = Squeeze (x, axes) }", axes=np.zeros(0, "int64")),
            np.ones((1, 3, 1), "float32"),
            np.ones(3, "float32"),
        ),
        **{
            f"negative powers of {dtype}": (
                model_from(power.format(dtype), power=powers),
                np.array(bases, dtype),
                np.array(results, dtype),
            )
            for dtype in ("int32", "int64")
        },
    }
