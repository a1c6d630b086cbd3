"""Checkpoints: generations of nested state in a zarr group. docs/checkpoints.md gives the format."""

from locograd._io.checkpoint.reading import has_checkpoint, read_checkpoint
from locograd._io.checkpoint.writing import CheckpointWriter

__all__ = ["CheckpointWriter", "has_checkpoint", "read_checkpoint"]
