"""Nearest neighbours and UMAP, on tensors that may be cut across locales."""

from locograd.learn._neighbours import KNeighborsClassifier, KNeighborsRegressor, knn
from locograd.learn._umap import umap

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "knn", "umap"]
