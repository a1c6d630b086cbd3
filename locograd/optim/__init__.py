"""Optimizers, with the names, arguments, defaults and saved state of `torch.optim`.

Their state lives on the locales, chunked like its parameter.
"""

# Start at `Optimizer._propose`, which records each parameter's `Rule`. An `Update` computes the result, and commits it.

from locograd.optim import lr_scheduler, swa_utils
from locograd.optim._adagrad import Adadelta, Adagrad, RMSprop
from locograd.optim._adam import Adam, AdamW, RAdam
from locograd.optim._adam_variants import Adamax, NAdam, Yogi
from locograd.optim._composite import Composite, NoOp
from locograd.optim._lbfgs.optimizer import LBFGS
from locograd.optim._muon import Muon, muon_adamw
from locograd.optim._optimizer import Optimizer
from locograd.optim._sgd import SGD
from locograd.optim._shampoo import Shampoo
from locograd.optim._sparse_adam import SparseAdam

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Composite",
    "Muon",
    "NAdam",
    "NoOp",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Shampoo",
    "SparseAdam",
    "Yogi",
    "lr_scheduler",
    "muon_adamw",
    "swa_utils",
]
