"""Learning-rate schedules, like those of `torch.optim.lr_scheduler`.

A rate is an input of a step's plan, so changing it compiles nothing. Each schedule gives the rates of PyTorch's,
but its `state_dict` has a layout of its own, and only `CosineAnnealingWarmRestarts.step` takes an epoch.
"""

from locograd.optim.lr_scheduler._base import LRScheduler
from locograd.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from locograd.optim.lr_scheduler._cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from locograd.optim.lr_scheduler._plateau import ReduceLROnPlateau
from locograd.optim.lr_scheduler._ramps import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
