"""Measures of a model that add up over batches, for a `Trainer` or a `TrainingLoop`."""

from locograd._train.metrics import Accuracy, Loss, Metric

__all__ = ["Accuracy", "Loss", "Metric"]
