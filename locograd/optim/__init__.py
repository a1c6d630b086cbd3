"""Optimizers, spelled as in PyTorch. Their state lives on the locales."""

from locograd.optim._adam import Adam, AdamW
from locograd.optim._lbfgs import LBFGS
from locograd.optim._optimizer import Optimizer
from locograd.optim._sgd import SGD

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Optimizer"]
