"""The client's connection to one cluster: which workers are alive, what they hold, and calls to their services."""

import contextlib
import math
import pickle
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from concurrent.futures import Future as Promise
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any
from weakref import ref

from distributed import Client, Future, KilledWorker, default_client

from locograd._base.chunks import ChunkIndex
from locograd._base.errors import ClusterError, LocaleLostError, MemoryBudgetError, WorkerLost
from locograd._base.settings import seconds
from locograd._base.version import __version__
from locograd._graph import Spec
from locograd._runtime.client.checksum_events import ChecksumEvents
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import GpuReport, Locale, locales_of, this_process, with_gpus
from locograd._runtime.common.messages import ResidentId
from locograd._runtime.dask import adapter
from locograd._runtime.dask.scheduler_plugin import LocogradPlugin
from locograd._runtime.dask.scheduler_watch import POLL_SECONDS, SchedulerWatch, is_done_soon, start_in_background
from locograd._runtime.worker.installer import make_installer

_RECENT = 2.0  # seconds for which a training loop trusts the list of workers

ResidentNames = dict[tuple[ChunkIndex, str], ResidentId]  # by chunk index and worker's address


@dataclass(eq=False, slots=True, weakref_slot=True)
class Copies:
    """Where one cluster has the chunks of an array: in Dask futures, or resident. They are freed when this is."""

    spec: Spec
    resident: ResidentNames
    futures: dict[ChunkIndex, tuple["Future[Any]", int]] = field(default_factory=dict)


class FastWeakSet:
    """Unlike `weakref.WeakSet`, it runs no Python when a member dies, and any thread may list it at any time."""

    def __init__(self) -> None:
        self._references: dict[ref[object], None] = {}
        self._forget = self._references.pop

    def add(self, item: object) -> None:
        self._references[ref(item, self._forget)] = None

    def update(self, items: Iterable[object]) -> None:
        self._references.update(dict.fromkeys(map(ref, items, repeat(self._forget))))

    def __contains__(self, item: object) -> bool:
        return ref(item) in self._references

    def __len__(self) -> int:
        return len(self._references)

    def members(self) -> list[object]:
        return [item for reference in list(self._references) if (item := reference()) is not None]


class Session:
    """What locograd keeps for one Dask client. Its waits all end when a worker or the scheduler is lost."""

    def __init__(self, client: Client) -> None:
        if client.asynchronous:
            raise ClusterError("locograd needs a blocking client: make it without asynchronous=True")
        self.client, self.scheduler = client, SchedulerWatch(client)
        self.checksum_events = ChecksumEvents(client)
        self.lock = threading.RLock()
        self.addresses: set[str] = set()
        self.released: deque[tuple[str, ResidentId]] = deque()
        self.expired: deque[scratch.LeaseName] = deque()
        self.state = FastWeakSet()  # the distributed arrays of models and optimizers
        self.resident_at_most = 0  # bytes on any one worker
        self.arriving = 0  # bytes of the replica that is being copied, on any one worker
        self.departures = 0  # of workers, so far
        self.group: Any = None  # the `ProcessGroup` of the resident runner
        self.recorder: Any = None  # the `Recorder` of its log
        self._copies: dict[ref[Copies], ResidentNames] = {}
        self._dropped: deque[ref[Copies]] = deque()
        self._locales: list[Locale] = []
        self._checked = -_RECENT
        self._lost: set[str] = set()
        self._ready: set[str] = set()
        self._preloaded: set[str] = set()
        self._gpus: dict[str, GpuReport | None] = {}
        self._folders: dict[str, str] = {}
        self._joining: dict[str, Promise[Any]] = {}  # workers that are importing locograd
        self._recipients: deque[str] = deque()  # workers to which others were drained
        self._unplaced: deque[bytes] = deque()  # drained arrays that no worker was left to take
        self._paused_since: dict[str, float] = {}
        self._timeout = seconds("locale-timeout")
        if (found := adapter.install_plugin(self.scheduler, __version__)) != __version__:
            raise ClusterError(
                f"this scheduler has served locograd {found}, and cannot also serve {__version__}. Restart it; or, "
                f"once no client uses {found}, call client.unregister_scheduler_plugin({LocogradPlugin.name!r})"
            )
        scratch.listeners.add(self)
        adapter.call_every(client, 0.5, self._release_unused)

    @property
    def is_open(self) -> bool:
        return bool(self.client.status == "running")

    def locales(self, *, allow_cached: bool = False) -> list[Locale]:
        """The live locales, each ready for work. Waits for a first one; training does not wait for any other."""
        if allow_cached and time.monotonic() - self._checked < _RECENT:
            return self._locales
        with self.lock:
            self._timeout = seconds("locale-timeout")
            found = None
            while not found:
                listed = self._refresh_workers() or self._wait_for_workers()
                found = self._start_services(listed, may_skip_new=allow_cached and bool(self.group))
            self._locales, self._checked = with_gpus(found, self._gpus), time.monotonic()
            return self._locales

    def responsive_locales(self) -> list[Locale]:
        """Those that answer now. Of workers that die together, the scheduler may still list some."""
        while True:
            self.invalidate_locales()
            found = self.locales(allow_cached=True)
            with contextlib.suppress(WorkerLost):
                self.call("release", {locale.address: ([],) for locale in found})  # of nothing, just for the answer
                return found

    def preload_kernels(self) -> None:
        """Has the workers import the compiler while the client does something else. Nothing waits for that."""
        cpus = {locale.address for locale in self._locales if locale.device == "cpu"}
        if new := cpus - self._preloaded:
            self._preloaded |= new
            self.send("preload_kernels", dict.fromkeys(new, ()))

    def invalidate_locales(self) -> None:
        """Something failed, so the next plan must ask which workers there are."""
        self._checked = -_RECENT

    def check_workers(self, addresses: Iterable[str]) -> None:
        """Raise if one of these workers is gone, or has long been paused for lack of memory."""
        with self.lock:
            before = dict(self._folders)
            self._refresh_workers()
        for address in addresses:
            if address not in self.addresses or before.get(address) != self._folders[address]:
                raise self._loss_error(address)
            if time.monotonic() - self._paused_since.get(address, math.inf) > self._timeout:
                raise MemoryBudgetError(
                    f"Dask has paused locale {self._name_of(address)} for over {self._timeout:g} s, because its "
                    "memory is nearly full. Drop tensors that you no longer need, or give the workers more memory. "
                    f"If the disk of {self._folders[address]} is full, it cannot spill there"
                )

    def _loss_error(self, address: str) -> LocaleLostError:
        self.invalidate_locales()
        error = WorkerLost(f"locale {self._name_of(address)} (worker {address}) died, left or stopped answering")
        error.address = address
        return error

    def folder_of(self, address: str) -> str:
        """It tells a worker from one that has restarted at its address."""
        return self._folders[address]

    def _name_of(self, address: str) -> str:
        return next((locale.name for locale in self._locales if locale.address == address), "?")

    def wait_for_futures(
        self,
        futures: Sequence["Future[Any]"],
        addresses: Collection[str],
        inputs: Sequence["Future[Any]"],
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        """Wait for `futures`. Dask would wait for ever for tasks that are pinned to a dead worker."""
        while True:
            self.scheduler.check_open()
            self.scheduler.answer(adapter.start_on_loop(self.client, adapter.pause_for(futures, POLL_SECONDS)))
            if all(future.status == "finished" for future in futures):
                return
            self.check_workers(addresses)
            try:
                for future in futures:
                    if future.status in ("error", "cancelled"):
                        future.result()
            except (CancelledError, KilledWorker) as error:
                raise LocaleLostError(f"Dask gave up a task ({error})") from None
            if any(future.status != "finished" for future in inputs):
                raise LocaleLostError("the worker that held an input was lost")
            meanwhile()

    def watched(self, addresses: Collection[str], method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of the client that involves these workers. It would not notice by itself that one is lost."""
        return self._watch(addresses, start_in_background(self.client, method, *arguments, **options))

    def _watch(self, addresses: Collection[str], promise: "Promise[Any]") -> Any:
        try:
            while not is_done_soon(promise):
                self.check_workers(addresses)
            return promise.result()
        except (OSError, CancelledError, KeyError) as error:
            time.sleep(POLL_SECONDS)  # for the scheduler to hear of it too
            self.check_workers(addresses)
            raise LocaleLostError(f"a worker could not be reached ({error!r})") from error
        finally:
            promise.cancel()

    def run(self, addresses: Collection[str], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return dict(self.watched(addresses, self.client.run, function, *arguments, workers=list(addresses)))

    def send(self, verb: str, messages: Mapping[str, Any]) -> "Promise[Any]":
        """Starts a call of the `ClientContext` method `verb` on workers, by address. Pass the result to `receive`."""
        bodies = {address: pickle.dumps(message, protocol=5) for address, message in messages.items()}
        return adapter.start_on_loop(self.client, self._forward(verb, bodies))

    async def _forward(self, verb: str, bodies: dict[str, bytes]) -> Any:
        forward = adapter.scheduler_rpc(self.client).locograd_forward
        return await forward(client=self.client.id, verb=verb, messages=bodies, timeout=self._timeout)

    def receive(self, promise: "Promise[Any]") -> dict[str, Any]:
        answer = self.scheduler.answer(promise)
        if lost := answer.get("lost"):  # the scheduler may not have missed it yet
            self._lost.add(lost)
            self.departures += 1
            self.addresses = self.addresses - {lost}
            raise self._loss_error(lost)
        if "failure" in answer:
            raise pickle.loads(answer["failure"])
        return {address: pickle.loads(reply) for address, reply in answer["replies"].items()}

    def call(self, verb: str, messages: Mapping[str, Any]) -> dict[str, Any]:
        return self.receive(self.send(verb, messages))

    def new_copies(self, spec: Spec, names: ResidentNames) -> Copies:
        copies = Copies(spec, names)
        # The callback is a built-in: Python would drop a Ctrl-C that landed in a `__del__`, and a step drops hundreds.
        self._copies[ref(copies, self._dropped.append)] = names
        return copies

    def add_copy(self, copies: Copies, place: tuple[ChunkIndex, str], name: ResidentId) -> None:
        if copies.resident.setdefault(place, name) != name:
            self.released.append((place[1], name))

    def drop_copies(self, places: Mapping[Copies, Collection[tuple[ChunkIndex, str]]]) -> None:
        for copies, own in places.items():
            self.released.extend([(place[1], copies.resident.pop(place)) for place in own])

    def _live_copies(self) -> list[Copies]:
        return [copies for reference in list(self._copies) if (copies := reference())]

    def resident_bytes(self, without: Mapping[Copies, Collection[tuple[ChunkIndex, str]]] | None = None) -> int:
        """The most that a worker holds outside Dask's reach, if the chunks of an array are of one size."""
        held: Counter[str] = Counter()
        for copies in self._live_copies():
            if places := list(copies.resident):
                share = copies.spec.nbytes // len({index for index, _ in places})
                for _, address in set(places).difference(without[copies]) if without and copies in without else places:
                    held[address] += share
        return max((held[address] for address in self.addresses), default=0) + self.arriving

    def take_released(self) -> defaultdict[str, list[ResidentId]]:
        """The resident values that nothing refers to any more, by address."""
        names = defaultdict(list)
        for address, name in _take_all(self.released):
            names[address].append(name)
        for reference in _take_all(self._dropped):
            for (_, address), name in self._copies.pop(reference).items():
                names[address].append(name)
        return names

    async def _release_unused(self) -> None:
        """Frees on the workers what no training step has come along to free."""
        if self.recorder:
            self.recorder.begin_if_due()
        released, expired = self.take_released(), _take_all(self.expired)
        bodies = {
            address: pickle.dumps((released.get(address, []), expired))
            for address in self.addresses
            if (expired and address in self._ready) or address in released
        }
        if bodies and self.is_open:
            with contextlib.suppress(OSError, RuntimeError):  # closing frees it all anyway
                await self._forward("release", bodies)

    def _refresh_workers(self) -> list[Locale]:
        """The workers that can take work. The state of any that have left in good order is found again."""
        while True:
            self.scheduler.check_open()
            used = [*self._ready, *self._joining]
            workers = self.scheduler.answer(adapter.start_on_loop(self.client, self._list_workers(used)))
            for address, info in workers.items():
                # A worker that restarts on a fixed port has its old address, but a new folder and none of the state.
                if self._folders.setdefault(address, info["local_directory"]) != info["local_directory"]:
                    self._note_restart(address)
                    self._folders[address] = info["local_directory"]
            self._lost &= set(workers)
            paused = [address for address, info in workers.items() if info["status"] == "paused"]
            self._paused_since = {address: self._paused_since.get(address, time.monotonic()) for address in paused}
            self.departures += len(self.addresses - set(workers))
            self.addresses = set(workers) - self._lost
            with contextlib.suppress(WorkerLost):  # a recipient may be leaving too
                self._claim(self._recipients, [])
                return [locale for locale in locales_of(workers) if locale.address in self.addresses]

    async def _list_workers(self, used: list[str]) -> Any:
        """On the client's loop, where Ctrl-C cannot lose what the scheduler tells only once."""
        list_workers = adapter.scheduler_rpc(self.client).locograd_list_workers
        answer = await list_workers(client=self.client.id, timeout=self._timeout, used=used)
        self._recipients.extend(answer["recipients"])
        self._unplaced.extend(answer["unplaced"])
        return answer["workers"]

    def _note_restart(self, address: str) -> None:
        for copies in self._live_copies():
            for index, at in [key for key in copies.resident if key[1] == address]:
                copies.resident[index, f"{at} in {self._folders[at]}"] = copies.resident.pop((index, at))
        self.departures += 1
        self._joining.pop(address, None)
        self._ready.discard(address)
        self._lost.discard(address)
        if self.group:
            self.group.destroy()

    def _claim(self, recipients: deque[str], unplaced: list[bytes]) -> None:
        """Names outlast a move, so a recipient is asked which of all those in use it has."""
        while recipients:
            if (recipient := recipients[0]) in self.addresses:
                used = [(each, *item) for each in self._live_copies() for item in each.resident.items()]
                found = self.call("claim", {recipient: ([name for _, _, name in used], unplaced)})[recipient]
                for copies, (index, _), name in used:
                    if name in found:
                        self.add_copy(copies, (index, recipient), name)
            recipients.popleft()

    def _wait_for_workers(self) -> list[Locale]:
        limit = seconds("worker-wait")
        print(f"locograd: the cluster has no workers yet; waiting up to {limit:g} s", file=sys.stderr)
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if found := self._refresh_workers():
                return found
        raise ClusterError(
            f"no worker joined within {limit:g} s. Start some, or wait longer with "
            "dask.config.set({'locograd.worker-wait': '10 minutes'})"
        )

    def _start_services(self, locales: list[Locale], may_skip_new: bool) -> list[Locale] | None:
        """Start the service on those that are new, and give them what waited for a worker. None if one is lost."""
        new = [locale.address for locale in locales if locale.address not in self._ready]
        joining, install = self._joining, (make_installer(), __version__, self.client.id)
        for address in set(new) - set(joining):
            joining[address] = start_in_background(self.client, self.client.run, *install, workers=[address])
        if may_skip_new and len(new) < len(locales):
            new = [address for address in new if joining[address].done()]
        try:
            problems: dict[str, str | None] = {}
            for address in new:
                try:
                    problems |= self._watch([address], joining[address])
                finally:
                    joining.pop(address, None)
            if listed := [f"worker {address} {problem}" for address, problem in problems.items() if problem]:
                raise ClusterError(f"every worker needs locograd {__version__} installed, but {'; '.join(listed)}")
            if new:
                self._gpus |= self.call("report_device", dict.fromkeys(new, ()))
            self._ready.update(new)
            ready = [locale for locale in locales if locale.address in self._ready & self.addresses]
            while self._unplaced and ready:
                self._claim(deque([ready[len(self._unplaced) % len(ready)].address]), [self._unplaced[0]])
                self._unplaced.popleft()
        except WorkerLost:
            return None
        return ready


def _take_all(queue: deque[Any]) -> list[Any]:
    items = []
    with contextlib.suppress(IndexError):  # another thread may be draining it too
        while True:
            items.append(queue.popleft())
    return items


def session_of(client: Client) -> Session:
    return adapter.get_or_attach(client, Session)


def current_session() -> Session | None:
    try:
        client = default_client()
    except ValueError:
        return None
    return None if adapter.occupies_thread_of(client) else session_of(client)


def expect_kernels() -> None:
    """A hint that work is coming which will be compiled. What is wrong with the cluster is for that work to report."""
    with contextlib.suppress(ClusterError):
        if session := current_session():
            session.preload_kernels()


def current_locales(*, allow_cached: bool = False) -> list[Locale]:
    session = current_session()
    return session.locales(allow_cached=allow_cached) if session else [this_process()]
