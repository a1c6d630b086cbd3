"""The client's waits for its scheduler, which end in an error if that is frozen. Dask's own would go on for ever."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures import Future as Promise
from typing import Any

from distributed import Client

from locograd._base.errors import ClientClosed
from locograd._base.settings import seconds

POLL_SECONDS = 0.25
_LONGEST_TICK = 1.0  # a longer gap between two looks means that the client stood still, or was not waiting
_PAUSE = 1 / 20  # of the timeout, between two pings. One at every look would cost more than a jitted step


class SchedulerWatch:
    """An answer may take any time, as a step does. So it is a ping beside it that must be answered."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._ping: Promise[Any] | None = None
        self._silence = self._looked = 0.0

    def call(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls a blocking method of the client, or a handler of the scheduler, that involves no worker."""
        return self.answer(start_in_background(self.client, method, *arguments, **options))

    def answer(self, promise: "Promise[Any]") -> Any:
        while not is_done_soon(promise):
            self.check_open()
            self._check_silence()
        try:
            return promise.result()
        except (OSError, CancelledError) as error:
            raise ClientClosed(f"the cluster's scheduler stopped answering: {error!r}") from error

    def check_open(self) -> None:
        if self.client.status != "running":
            raise ClientClosed("the client was closed, or lost its scheduler")

    def _check_silence(self) -> None:
        """The count outlasts the error, so that the clean-up after it does not wait as long again."""
        now, ping, scheduler = time.monotonic(), self._ping, self.client.scheduler
        self._silence, self._looked = self._silence + min(now - self._looked, _LONGEST_TICK), now
        limit = seconds("scheduler-timeout")
        if ping is None:
            self._silence = min(self._silence, _PAUSE * limit)
        if ping and ping.done() and not (ping.cancelled() or ping.exception()):
            self._silence, self._ping = 0.0, None
        elif ping.done() if ping else self._silence >= _PAUSE * limit:
            self._ping = start_in_background(self.client, scheduler.echo) if scheduler else None
        if self._silence > limit:
            raise ClientClosed(
                f"the scheduler at {getattr(scheduler, 'address', '?')} has not answered for {limit:g} s: it is frozen "
                "or cut off. If it is only busy, wait longer with "
                "dask.config.set({'locograd.scheduler-timeout': '5 minutes'})"
            )


def start_in_background(
    client: Client, method: Callable[..., Any], /, *arguments: Any, **options: Any
) -> "Promise[Any]":
    """Start one of the client's blocking methods, so that the caller can watch the cluster meanwhile."""

    async def call() -> Any:
        return await method(*arguments, **options)  # on its own loop, a client's methods are coroutines

    return asyncio.run_coroutine_threadsafe(call(), client.loop.asyncio_loop)  # type: ignore[union-attr]


def is_done_soon(promise: "Promise[Any]") -> bool:
    """Waits a moment for it."""
    with contextlib.suppress(TimeoutError, CancelledError):
        promise.exception(timeout=POLL_SECONDS)
    return promise.done()
