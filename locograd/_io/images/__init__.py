"""`from_images`. Start with `reading`; `listing` finds the files, and `decoding` turns one into pixels."""

from locograd._io.images.reading import from_images

__all__ = ["from_images"]
