"""Gradient clipping, weight and spectral normalisation, and packed sequences, like those of `torch.nn.utils`."""

from locograd.nn.utils import parametrizations, parametrize, rnn
from locograd.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from locograd.nn.utils._flat_norms import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "weight_norm",
]
