"""Small ONNX files, written in the standard's text format."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def model_from(text, opset=18, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    return model


def saved(folder, model, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def classifier():
    """With the shape arithmetic that PyTorch writes for ``x.view(len(x), -1)``."""
    text = """(float[batch, 2, 6, 6] images) => (float[batch, 30] logits) {
        a = Conv <pads = [1, 1, 1, 1]> (images, kernels)
        b = BatchNormalization (a, scale, shift, mean, variance)
        c = Relu (b)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        shape = Shape (d)
        zero = Constant <value = int64 {0}> ()
        rows = Gather (shape, zero)
        listed = Unsqueeze (rows, first)
        flat = Concat <axis = 0> (listed, rest)
        e = Reshape (d, flat)
        f = Mul (e, gain)
        logits = Gemm <transB = 1> (f, weight, bias)
    }"""
    return model_from(
        text,
        kernels=normal(4, 2, 3, 3),
        **{name: abs(normal(4, seed=i)) + 0.5 for i, name in enumerate(["scale", "shift", "mean", "variance"])},
        first=[0],
        rest=[-1],
        gain=np.float32(0.5),
        weight=normal(30, 36) / 6,
        bias=normal(30),
    )
