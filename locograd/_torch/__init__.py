"""Imports PyTorch modules. `capture` makes a `Program`, which runs without PyTorch by the rules in `operators`."""

from locograd._torch.importing import from_torch

__all__ = ["from_torch"]
