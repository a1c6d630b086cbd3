"""Nearest neighbours and UMAP, for data that may be chunked across locales."""

from locograd.learn._neighbours import KNeighborsClassifier, KNeighborsRegressor, knn
from locograd.learn._umap import umap

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "knn", "umap"]
