"""Checkpoints: nested state in a zarr group. docs/reference/checkpoints.md gives the format.

Each save fills a new subgroup, a *generation*, and one write of the root document commits it. Start with `writing`.
"""

from locograd._io.checkpoint.background import BackgroundWriter
from locograd._io.checkpoint.reading import has_checkpoint, read_checkpoint
from locograd._io.checkpoint.writing import CheckpointWriter

__all__ = ["BackgroundWriter", "CheckpointWriter", "has_checkpoint", "read_checkpoint"]
