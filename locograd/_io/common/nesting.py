"""The limit on how deeply a file's contents may be nested, and a JSON parser that enforces it."""

import json
from typing import Any

MAX_DEPTH = 100  # as in protocol buffers, and so in ONNX
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"


def parse_json(content: str | bytes, **options: Any) -> Any:
    """Like `json.loads`, but a document that is nested too deeply is a `ValueError` too."""
    try:
        document = json.loads(content, **options)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [value for value in level if isinstance(value, (list, dict))]):
            return document
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    raise ValueError(TOO_DEEP)
