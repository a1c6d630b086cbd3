"""What locograd keeps for one Dask client: its locales, and its line to their services."""

import contextlib
import math
import pickle
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future as Promise
from typing import Any

from distributed import Client, default_client

from locograd._errors import ClusterError, LocaleLostError, MemoryBudgetError
from locograd._graph.node import next_serial
from locograd._runtime import dask_adapter, scratch
from locograd._runtime.holding import Holding, ResidentId
from locograd._runtime.locales import Locale, locales_of, this_process
from locograd._runtime.relay import Relay
from locograd._settings import seconds
from locograd._version import __version__

_RECENT = 2.0  # seconds for which a training loop trusts the list of workers


class Session:
    def __init__(self, client: Client) -> None:
        if client.asynchronous:
            raise ClusterError("locograd needs a blocking client: make it without asynchronous=True")
        self.client = client
        self.lock = threading.RLock()
        self.addresses: set[str] = set()
        self.released: deque[tuple[str, ResidentId]] = deque()
        self.expired: deque[scratch.LeaseName] = deque()
        self.state: weakref.WeakSet[Holding] = weakref.WeakSet()  # of models and optimizers
        self.team: Any = None
        self._locales: list[Locale] = []
        self._checked = -_RECENT
        self._lost: set[str] = set()
        self._ready: set[str] = set()
        self._folders: dict[str, str] = {}
        self._born: dict[str, int] = {}
        self._paused_since: dict[str, float] = {}
        self._patience = seconds("locale-timeout")
        client.register_plugin(Relay())
        scratch.listeners.add(self)
        dask_adapter.every(client, 0.5, self._tidy)

    @property
    def is_open(self) -> bool:
        return bool(self.client.status == "running")

    def locales(self, *, recent_will_do: bool = False) -> list[Locale]:
        """The live locales, each ready for work. Waits for a first one."""
        if recent_will_do and time.monotonic() - self._checked < _RECENT:
            return self._locales
        with self.lock:
            found = self._ask() or self._wait_for_workers()
            if new := [locale for locale in found if locale.address not in self._ready]:
                self._prepare(new)
                self._ready.update(locale.address for locale in new)
            self._locales, self._checked = found, time.monotonic()
            self._patience = seconds("locale-timeout")
            return found

    def check_workers(self, locales: list[Locale]) -> None:
        """Raise if one of `locales` is gone, or has long been paused for lack of memory."""
        self._ask()
        for locale in locales:
            if locale.address not in self.addresses:
                raise self.lost(locale.address)
            if time.monotonic() - self._paused_since.get(locale.address, math.inf) > self._patience:
                raise MemoryBudgetError(
                    f"Dask has paused locale {locale.name} for over {self._patience:g} s, because its memory is "
                    "nearly full. Drop tensors that you no longer need, or give the workers more memory"
                )

    def still_holds(self, address: str, name: ResidentId) -> bool:
        return address in self.addresses and name[0] > self._born.get(address, -1)

    def lost(self, address: str) -> LocaleLostError:
        """Stop using a worker, which the scheduler may not have missed yet."""
        self._lost.add(address)
        self.addresses = self.addresses - {address}
        self._checked = -_RECENT
        name = next((locale.name for locale in self._locales if locale.address == address), "?")
        return LocaleLostError(
            f"locale {name} (worker {address}) died or stopped answering; its log may say why. "
            "What it held is lost: rebuild those tensors, or load the model and optimizer from a saved state"
        )

    def send(self, verb: str, messages: Mapping[str, Any]) -> "Promise[Any]":
        """Start a call of the workers' services, by address. Pass what this gives to `receive`."""
        bodies = {address: pickle.dumps(message, protocol=5) for address, message in messages.items()}
        return dask_adapter.start_on_loop(
            self.client, dask_adapter.relay_call(self.client, verb, bodies, self._patience)
        )

    def receive(self, promise: "Promise[Any]") -> dict[str, Any]:
        while True:
            try:
                answer = promise.result(timeout=0.5)
                break
            except TimeoutError:
                self._check_open()
            except OSError as error:
                raise LocaleLostError(f"the cluster's scheduler stopped answering: {error}") from error
        if "lost" in answer:
            raise self.lost(answer["lost"])
        if "failure" in answer:
            raise pickle.loads(answer["failure"])
        return {address: pickle.loads(reply) for address, reply in answer["replies"].items()}

    def call(self, verb: str, messages: Mapping[str, Any]) -> dict[str, Any]:
        return self.receive(self.send(verb, messages))

    def take_released(self) -> dict[str, list[ResidentId]]:
        """The resident values that nothing refers to any more, by address."""
        names = defaultdict(list)
        for address, name in _drained(self.released):
            names[address].append(name)
        return names

    async def _tidy(self) -> None:
        """Frees on the workers what no training step has come along to free."""
        released, expired = self.take_released(), _drained(self.expired)
        bodies = {
            address: pickle.dumps((released.get(address, []), expired))
            for address in self.addresses
            if expired or address in released
        }
        if bodies and self.is_open:
            with contextlib.suppress(OSError, RuntimeError):  # closing frees it all anyway
                await dask_adapter.relay_call(self.client, "release", bodies, self._patience)

    def _check_open(self) -> None:
        if not self.is_open:
            raise LocaleLostError("the client was closed, or lost its scheduler")

    def _ask(self) -> list[Locale]:
        self._check_open()
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        for address, info in workers.items():
            # A worker that restarts on a fixed port has its old address, but a new folder and none of the state.
            if self._folders.setdefault(address, info["local_directory"]) != info["local_directory"]:
                self._folders[address], self._born[address] = info["local_directory"], next_serial()
                self._ready.discard(address)
                self._lost.discard(address)
                if self.team:
                    self.team.disband()
        self._lost &= set(workers)
        paused = [address for address, info in workers.items() if info["status"] == "paused"]
        self._paused_since = {address: self._paused_since.get(address, time.monotonic()) for address in paused}
        self.addresses = set(workers) - self._lost
        return [locale for locale in locales_of(workers) if locale.address in self.addresses]

    def _wait_for_workers(self) -> list[Locale]:
        limit = seconds("worker-wait")
        print(f"locograd: the cluster has no workers yet; waiting up to {limit:g} s", file=sys.stderr)
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if found := self._ask():
                return found
        raise ClusterError(
            f"no worker joined within {limit:g} s. Start some, or wait longer with "
            "dask.config.set({'locograd.worker-wait': '10 minutes'})"
        )

    def _prepare(self, locales: list[Locale]) -> None:
        budgets = {locale.address: locale._budget for locale in locales}
        problems = self.client.run(_installer(), __version__, budgets, workers=list(budgets))
        if listed := [f"worker {address} {problem}" for address, problem in problems.items() if problem]:
            raise ClusterError(f"every worker needs locograd {__version__} installed, but {'; '.join(listed)}")


def _installer() -> Callable[..., str | None]:
    def install(version: str, budgets: dict[str, int], dask_worker: Any) -> str | None:
        # A nested function travels by value, so it can report that the package is missing.
        try:
            from locograd._runtime.service import start_service
            from locograd._version import __version__ as found
        except ImportError as error:
            return f"cannot import it ({error})"
        if found != version:
            return f"has version {found}"
        start_service(dask_worker, budgets[dask_worker.address])
        return None

    return install


def _drained(queue: deque[Any]) -> list[Any]:
    items = []
    with contextlib.suppress(IndexError):  # another thread may be draining it too
        while True:
            items.append(queue.popleft())
    return items


def session_of(client: Client) -> Session:
    session: Session = dask_adapter.attached(client, Session)
    return session


def current_session() -> Session | None:
    try:
        client = default_client()
    except ValueError:
        return None
    return session_of(client)


def current_locales(*, recent_will_do: bool = False) -> list[Locale]:
    session = current_session()
    return session.locales(recent_will_do=recent_will_do) if session else [this_process()]
