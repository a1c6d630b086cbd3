"""Measures of a model that add up over batches, for a `Trainer` or a `TrainingLoop`."""

from locograd._train.metrics import AUROC, F1, MAE, R2, RMSE, Accuracy, Loss, Metric, Precision, Recall, TopKAccuracy

__all__ = ["AUROC", "F1", "MAE", "R2", "RMSE", "Accuracy", "Loss", "Metric", "Precision", "Recall", "TopKAccuracy"]
