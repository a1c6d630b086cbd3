"""A published transformer, and sentences for it."""

import numpy as np


def path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def inputs(batch, length):
    random = np.random.default_rng(0)
    ids = random.integers(1000, 30000, (batch, length))
    return ids, (np.arange(length) < random.integers(3, length + 1, (batch, 1))).astype("int64"), 0 * ids
