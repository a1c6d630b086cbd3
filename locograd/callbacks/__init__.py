"""Hooks that a `Trainer` or a `TrainingLoop` calls as the run goes: progress, logs, best or averaged weights."""

from locograd.callbacks._base import Callback
from locograd.callbacks._early_stopping import EarlyStopping
from locograd.callbacks._ema import EMA
from locograd.callbacks._loggers import CSVLogger, TensorBoardLogger
from locograd.callbacks._model_checkpoint import ModelCheckpoint
from locograd.callbacks._printing import ProgressBar, Summary

__all__ = [
    "EMA",
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "ModelCheckpoint",
    "ProgressBar",
    "Summary",
    "TensorBoardLogger",
]
