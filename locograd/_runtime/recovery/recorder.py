"""Logs each computation that keeps results on a cluster, and replicates the live ones on a thread when that is due.

A *round* covers the entries that exist when it opens. It waits for a few more computations, by which time the older
generations of a loop's state have been dropped. What is still held then, or was used meanwhile, gets a replica.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from locograd._base.errors import LocogradError
from locograd._base.settings import interval
from locograd._graph.node import next_serial
from locograd._runtime.client.chunk_copy import ChunkCopy
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.session import FastWeakSet, Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.scratch import MemoryReservation
from locograd._runtime.recovery import log, replicas
from locograd._runtime.recovery.arguments import dask_reader_in, readers_in
from locograd._runtime.recovery.log import Entry, Value
from locograd._runtime.recovery.recipe import FunctionRecipe, GraphRecipe, Needs

_ENTRY_BYTES, _PAYLOAD_BYTES, _NODE_BYTES = 16 << 10, 128, 256  # estimates; the first also bounds a replay's length
_MOST_BETWEEN_ROUNDS = 1 << 30  # bytes logged
_DASK_ARRAYS_IN_LOG = 4  # however large: a data set that all steps read must not cut the log
_LATER_COMPUTATIONS = 3  # a pipeline keeps the state of two steps, to roll them back
_MOST_LATER = 64
_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.25
_PAUSE = 100  # times as long as a round took, until one may begin early
_MOST_FAILURES = 3


class _Round:
    """An open round, for the entries up to the serial number `through`."""

    def __init__(self, follows_change: bool) -> None:
        self.through, self.follows_change = next_serial(), follows_change
        self.used: dict[DistributedArray, None] = {}  # their results that later computations took, held till copied
        self.used_bytes = self.later = 0
        self.is_hurried = False
        self.changed = threading.Event()


class Recorder:
    """The log and the replicas of one session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.lock = threading.RLock()  # for the entries. Nothing waits for the cluster while it holds this
        self.is_too_large = False  # whether the latest round left out a step's state
        self.diverged = 0  # when the latest step began whose replay got other values, by `time.time_ns`
        self._arrays = FastWeakSet()  # those on the cluster that have a lineage
        self._recipes: WeakKeyDictionary[Any, GraphRecipe] = WeakKeyDictionary()  # by plan
        self._locales: Sequence[Locale] = ()
        self._round: _Round | None = None
        self._thread: threading.Thread | None = None
        self._every, self._failures = math.inf, 0
        self._since, self._latest = math.inf, 0.0  # the times of the first and the last entry that no round has covered
        self._logged, self._limit = 0, log.MOST_BYTES  # bytes since the latest round, and how many make the next due
        self._has_read = self._is_exposed = False  # whether one-off work has read a store, and a step has followed
        self._next_early = 0.0
        self._dask_readers: WeakSet[Any] = WeakSet()  # whose data has been counted
        self._replicated: WeakSet[Entry] = WeakSet()  # that have had replicas on the workers
        self._needs: dict[object, int] = {}  # in bytes, of the task graphs that are running
        self._need = 0  # the greatest of those that have ended since the latest round

    @contextlib.contextmanager
    def leaving_room(self, need: int) -> Iterator[None]:
        """Replicas cannot spill, so they must leave `need` bytes to this computation, and to the next like it."""
        key = object()
        try:
            self._needs[key] = need
            yield
        finally:
            with self.lock:
                self._need = max(self._need, self._needs.pop(key, 0))

    def resident_without_replicas(self, spared: Sequence[DistributedArray]) -> int:
        """What `Session.resident_bytes` would be after `drop_replicas`."""
        with self.lock:
            extra = replicas.extra_copies(self._droppable(spared), self.live(), self._session)
        return self._session.resident_bytes(extra) - self._session.arriving

    def drop_replicas(self, spared: Sequence[DistributedArray]) -> None:
        """Frees their memory, except those that lost arrays or `spared` ones rest on. A later round makes them anew."""
        session = self._session
        self._end_round()
        with session.lock, self.lock:
            entries = self._droppable(spared)
            session.drop_copies(replicas.extra_copies(entries, self.live(), session, only_live=True))
            for entry in entries:
                self._replicated.discard(entry)
                entry.replicas, entry.gap = {}, entry.gap and "its replica gave way to work that needed the memory"
            self._since = time.monotonic()
        released = session.take_released()
        if messages := {address: (released[address],) for address in session.addresses & released.keys()}:
            session.call("release", messages)

    def _droppable(self, spared: Sequence[DistributedArray]) -> list[Entry]:
        if not self._replicated:
            return []
        lost = [array for array in self.live().values() if not array.is_alive()]  # and waiting for their replay
        needed = log.reach_of(each.lineage for each in (*spared, *lost) if each.lineage).needed
        return [entry for entry in self._replicated if entry not in needed]

    def replace(self, lost: DistributedArray, equal: DistributedArray) -> None:
        """Gives an array its chunks by other means than a replay. The next round covers it."""
        with self._session.lock, self.lock:
            lost.lineage, lost.gap = (Entry.for_given(lost), 0) if equal.arrays is None else None, ""
            lost.become(equal)
            self._arrays.add(lost)

    def live(self) -> dict[Value, DistributedArray]:
        arrays: list[Any] = self._arrays.members()
        return {value: array for array in arrays if (value := array.lineage) and array.session is self._session}

    def record(self, job: Job, locales: Sequence[Locale], execution: Execution, started: int) -> None:
        """Logs a job that has started, at `started` by `time.time_ns`."""
        recipe, nbytes = self._recipes.get(job.plan), 0
        if recipe is None or recipe.fetched != job.fetched:
            recipe = self._recipes[job.plan] = GraphRecipe(job)
            nbytes = _NODE_BYTES * len(recipe.structure.entries)
        payload = job.payloads.__getitem__
        entry = Entry(recipe, (), list(map(payload, recipe.argument_slots)), int(job.key.repeated), started)
        entry.nbytes, entry.checksums = nbytes + recipe.argument_bytes, execution.checksums
        self._append(entry, list(map(payload, recipe.input_slots)), recipe.objects, execution.kept, locales)

    def record_steps(
        self,
        inputs: Sequence[DistributedArray],
        outputs: Sequence[DistributedArray],
        replay: Callable[[list[DistributedArray], list[Any]], list[DistributedArray]],
        *,
        steps: int,
        payloads: Sequence[Any],
        checksums: bytes,
        started: int,
    ) -> None:
        """Logs steps that did not each pass through `record`. ``replay(inputs, payloads)`` gives `outputs` again."""
        recipe = FunctionRecipe(replay, Needs(range(len(inputs)), range(len(payloads))))
        entry = Entry(recipe, (), list(payloads), steps, started)
        entry.nbytes = sum(getattr(payload, "nbytes", 0) for payload in payloads)
        entry.checksums = checksums
        self._append(entry, inputs, range(len(payloads)), outputs, self._locales)

    def _append(
        self,
        entry: Entry,
        inputs: Sequence[DistributedArray],
        objects: Sequence[int],
        outputs: Sequence[DistributedArray],
        locales: Sequence[Locale],
    ) -> None:
        arguments = entry.arguments
        entry.nbytes += _ENTRY_BYTES + _PAYLOAD_BYTES * (len(inputs) + len(arguments))
        for at in objects:
            if isinstance(reservation := arguments[at], MemoryReservation):
                arguments[at] = reservation.detached()
                entry.nbytes += arguments[at].nbytes
            elif not entry.steps and (reader := dask_reader_in(arguments[at])):
                arguments[at], entry.seconds = ref(reader), math.inf  # a persisted tensor must not keep Dask's data too
        readers = list(readers_in(arguments[at] for at in objects))
        for reader in filter(None, map(dask_reader_in, readers)):
            if reader not in self._dask_readers:
                self._dask_readers.add(reader)
                entry.nbytes += min(reader.staged_bytes, log.MOST_BYTES // _DASK_ARRAYS_IN_LOG)
        with self.lock:
            entry.sources = [(each.arrays is None and each.lineage) or self._given(each, entry) for each in inputs]
            entry.serial = next_serial()
            entry.has_read = bool(readers)
            if entry.steps:
                entry.has_read |= any(source.has_read for source, _ in entry.sources)
                self._is_exposed |= self._has_read
                self._has_read = False
            else:
                entry.seconds += (time.time_ns() - entry.started) / 1e9
                self._has_read |= bool(readers)
            for number, dist_array in enumerate(outputs):
                dist_array.lineage = (entry, number)
            self._arrays.update(outputs)
            self._logged += entry.nbytes
            self._latest = time.monotonic()
            self._since = min(self._since, self._latest)
            if locales is not self._locales:
                before, self._locales = self._locales, locales
                if before and {locale.address for locale in before} != {locale.address for locale in locales}:
                    self._since = -math.inf  # replicas may have lost a copy, or gained a place
            if self._round:
                self._hold_inputs(self._round, inputs)
        self._every = interval("spare-every")
        if self._is_due():
            with self.lock:
                self._begin()
        if self._logged > 2 * self._limit and self._round is None and (thread := self._thread):
            thread.join(_IDLE_SECONDS)  # the loop logs faster than the replica is made

    def _given(self, dist_array: DistributedArray, user: Entry) -> Value:
        """The log holds a client's array without its copies on the workers; a large one, only for a step."""
        if dist_array.lineage is None:
            dist_array.lineage = (Entry.for_given(dist_array), 0)
            if dist_array.arrays is None:
                self._arrays.add(dist_array)
        entry: Entry = dist_array.lineage[0]
        is_wanted = user.steps or dist_array.spec.nbytes <= log.MOST_BYTES
        if dist_array.arrays is not None and is_wanted and not entry.replicas:
            entry.replicas[0] = dist_array.without_copies()
            self._logged += dist_array.spec.nbytes
        return entry, 0

    def _hold_inputs(self, round: _Round, inputs: Sequence[DistributedArray]) -> None:
        new = [each for each in inputs if each.lineage[0].serial <= round.through and each not in round.used]
        for of_steps in (True, False):  # a persisted data set must not crowd out the state
            group = [each for each in new if each.arrays is None and bool(each.lineage[0].steps) == of_steps]
            nbytes = round.used_bytes + sum(each.spec.nbytes for each in group) // len(self._locales)
            if replicas.replicas_fit(nbytes // 2, self._locales[0]):
                round.used_bytes = nbytes
                round.used.update(dict.fromkeys(group))
            elif of_steps and group:
                self.is_too_large = True
        round.later += 1
        round.changed.set()

    def replicate(self) -> None:
        """Returns once a round has covered all that is logged."""
        self._end_round()
        with self.lock:
            if self._since < math.inf:
                self._begin()
        self._end_round()

    def _end_round(self) -> None:
        with self.lock:
            if self._round:
                self._round.is_hurried = True
                self._round.changed.set()
            thread = self._thread
        while thread and thread.is_alive():
            thread.join(_POLL_SECONDS)

    def repair(self) -> list[Locale]:
        """After a loss, gives the replicas their second copies again, so that they outlast the next one too.

        Returns the locales that answer.
        """
        session = self._session
        while True:
            locales = session.responsive_locales()
            departures = session.departures
            if self._copy_again(locales) or departures == session.departures:
                return locales

    def _copy_again(self, locales: Sequence[Locale]) -> bool:
        """False if a worker failed it."""
        with self.lock:
            entries = log.reach_of(self.live()).needed
            held = [each for entry in entries for each in entry.replicas.values() if each.session and each.is_alive()]
        if len(locales) > 1:
            placement = replicas.place(held, self._session, locales)
            try:
                if replicas.fits(placement.load, locales, 0.5):  # there may be two generations
                    ChunkCopy(self._session, placement.wanted).wait()
            except LocogradError:
                return False
        return True

    def _live_locales(self) -> list[Locale]:
        return [locale for locale in self._locales if locale.address in self._session.addresses]

    def begin_if_due(self) -> None:
        """For the client's event loop, which must not wait. By this, the last steps of a loop are covered too."""
        if self._is_due() and self.lock.acquire(blocking=False):
            try:
                self._begin()
            finally:
                self.lock.release()

    def _is_due(self) -> bool:
        now = time.monotonic()
        is_early = self._is_exposed and now >= self._next_early  # the store may be overwritten, as by a save
        return self._since < math.inf and (now - self._since >= self._every or self._logged >= self._limit or is_early)

    def _begin(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._round = _Round(follows_change=self._since == -math.inf)
            self._since, self._logged, self._is_exposed = math.inf, 0, False
            self._thread = threading.Thread(target=self._run, args=[self._round], name="locograd-replicas", daemon=True)
            self._thread.start()

    def _run(self, round: _Round) -> None:
        try:
            if round.follows_change:  # a worker that left may have handed a copy to the one that had the other
                self._copy_again(self._live_locales())
            while self._session.is_open and not self._is_ready(round):
                round.changed.wait(_POLL_SECONDS)
                round.changed.clear()
            began = time.monotonic()
            self._cover(round)
            self._next_early = began + _PAUSE * (time.monotonic() - began)
        except Exception:
            if self._session.is_open:
                raise
        finally:
            self._round, self._session.arriving = None, 0
            round.used.clear()

    def _is_ready(self, round: _Round) -> bool:
        if round.is_hurried or round.later > _MOST_LATER:
            return True
        if round.later < _LATER_COMPUTATIONS and time.monotonic() - self._latest < _IDLE_SECONDS:
            return False
        through = round.through if round.later >= _LATER_COMPUTATIONS else math.inf
        return not any(entry.serial <= through and _is_running(array) for (entry, _), array in self.live().items())

    def _cover(self, round: _Round) -> None:
        session = self._session
        with self.lock:
            self._round, live = None, self.live()
            older = {value: array for value, array in live.items() if value[0].serial <= round.through}
            # What is lost or still running keeps its log, which a replay may need at any moment.
            spared = [value for value, array in older.items() if _is_running(array) or not array.is_alive()]
            locales = self._live_locales()
            gap = "replicas are turned off" if self._every == math.inf else "it had no second locale for a replica"
            chosen = {}
            if len(locales) > 1 and self._every < math.inf:
                gap, worth = "it is too large for a replica", set(replicas.worth_copying(live)).difference(spared)
                chosen = {value: array.snapshot() for value, array in older.items() if value in worth}
            in_use = {entry for (entry, _), array in older.items() if array in round.used}
            in_use.update(sorted({entry for entry, _ in chosen}, key=lambda entry: entry.serial)[-1:])
            del live, older
            round.used.clear()
            need, self._need = max([self._need, *self._needs.values()]), 0
        choice, is_whole = replicas.choose(chosen, in_use, session, locales, need) if chosen else None, False
        if choice:
            session.arriving = replicas.most_bytes(choice.wanted)
            session.resident_at_most += session.arriving
            with self.lock:
                later = max([self._need, *self._needs.values()])
            if later > need:  # work has begun that could not count what is arriving
                choice = replicas.choose(chosen, in_use, session, locales, need := later)
        is_crowded = bool(need and choice and len(choice.replicas) < len(chosen))
        del chosen, in_use
        if choice:
            self.is_too_large |= choice.is_too_large
            with contextlib.suppress(LocogradError):  # the next computation finds out what is lost
                ChunkCopy(session, choice.wanted).wait()
                is_whole = True
            session.arriving = 0
        with self.lock:
            self._failures = self._failures + 1 if choice and not is_whole else 0
            if choice and is_whole:
                for (entry, number), replica in choice.replicas.items():
                    entry.replicas[number] = replica
                    self._replicated.add(entry)
                copied = sum(replica.spec.nbytes for replica in choice.replicas.values())
                self._limit = max(log.MOST_BYTES, min(copied, _MOST_BETWEEN_ROUNDS))
            # Or slow copies would follow each other without a pause; and what work has crowded out gets another turn.
            if -math.inf < self._since and (self._since < math.inf or is_crowded):
                self._since = time.monotonic()
            if 0 < self._failures <= _MOST_FAILURES:
                self._since = -math.inf
            else:
                log.trim(self.live(), round.through, spared, f"{gap}, and its log grew too long")


def _is_running(dist_array: DistributedArray) -> bool:
    return bool((pending := dist_array.pending) and not pending.failure)


def recorder_of(session: Session) -> Recorder:
    if session.recorder is None:
        with session.lock:
            session.recorder = session.recorder or Recorder(session)
    recorder: Recorder = session.recorder
    return recorder
