"""Shows how training goes: a live bar in a terminal or a notebook, a line an epoch in a log."""

import sys
from collections.abc import Mapping
from typing import Any


class Progress:
    def __init__(self, enabled: bool, done: int, total: int) -> None:
        self._enabled = enabled
        self._bar: Any = None
        if enabled and done < total and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm.auto import tqdm

            self._bar = tqdm(initial=done, total=total, unit="step", dynamic_ncols=True)

    def step(self, epoch: int, loss: float) -> None:
        if self._bar is not None:
            self._bar.set_description(f"epoch {epoch + 1}", refresh=False)
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update()

    def epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self.say(f"epoch {epoch + 1}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.write(line, file=sys.stderr)
        elif self._enabled:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
