"""The metrics that `locograd.metrics` exports. Start at `base`."""

from locograd._train.metrics.auroc import AUROC
from locograd._train.metrics.base import Loss, Metric
from locograd._train.metrics.classification import F1, Accuracy, Precision, Recall, TopKAccuracy
from locograd._train.metrics.regression import MAE, R2, RMSE

__all__ = ["AUROC", "F1", "MAE", "R2", "RMSE", "Accuracy", "Loss", "Metric", "Precision", "Recall", "TopKAccuracy"]
