"""The loader and the trainer."""
