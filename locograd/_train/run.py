"""The base of `Trainer` and `TrainingLoop`: a run's progress, history, callbacks, scheduler and state."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.decompose import LossDecomposer
from locograd._train.aggregation.totals import Totals, as_mean, total_loss
from locograd._train.history import History, Timing
from locograd._train.metrics import Loss, Metric
from locograd._train.precision import LossScale
from locograd._train.schedulers import as_one_scheduler, default_interval, follows_loss, members
from locograd._train.state.attributes import ContentsSnapshot, walk
from locograd._train.state.callback_attributes import CallbackAttributes
from locograd._train.state.hyperparameters import HyperparameterChanges, Roots
from locograd._train.state.snapshot import Snapshot
from locograd.callbacks import EMA, Callback
from locograd.nn import Module
from locograd.optim import LBFGS, Composite, Optimizer
from locograd.optim._optimizer import check_step_is_built_in
from locograd.optim._update import run_uninterrupted


class Progress(NamedTuple):
    """How far a run has come, counting only steps that have finished everywhere. Checkpoints store its fields."""

    steps: int = 0
    epoch: int = 0
    epoch_steps: int = 0  # in this epoch, like all that follows
    batch: int = 0
    rows: int = 0
    totals: Totals = {}  # noqa: RUF012
    is_begun: bool = False  # whether callbacks were told that this epoch began


class Run:
    """A training run, as callbacks see it: the base of `Trainer` and `TrainingLoop`.

    Attributes
    ----------
    model, optimizer, scheduler, metrics, callbacks
        As they were given, but a list of optimizers is their `Composite`.
    history : History
        The losses and metrics so far.
    total_steps : int or None
        The step count at which it will end, unless it is stopped.
    """

    def __init__(
        self,
        model: Module | None,
        optimizer: Optimizer | Sequence[Optimizer],
        metrics: Iterable[Metric],
        callbacks: Iterable[Callback],
        scheduler: Any,
        scheduler_interval: str | None,
        clip_grad_norm: float | None,
    ) -> None:
        if isinstance(optimizer, list | tuple):
            optimizer = optimizer[0] if len(optimizer) == 1 else Composite(*optimizer)
        self.optimizer = cast(Optimizer, optimizer)
        self.model, self.metrics, self.callbacks = model, list(metrics), list(callbacks)
        self.scheduler, self.clip_grad_norm = as_one_scheduler(scheduler, self.optimizer), clip_grad_norm
        self.scheduler_interval = default_interval(self.scheduler) if scheduler_interval is None else scheduler_interval
        self._check_options()
        self.history = History()
        self.total_steps: int | None = None
        self._progress = Progress()
        self._decomposer, self._attributes = LossDecomposer(), CallbackAttributes()
        self._changes: HyperparameterChanges | None = None
        self._loss_scale: LossScale | None = None
        self._tokens_in_a_row = 0
        self._is_stopping = False
        self._hook_caller: Callable[[str], None] | None = None  # while a `HookLog` calls the callbacks
        self._spent, self._since = 0.0, 0.0  # seconds in earlier calls, and when this one began
        self._step_began = 0.0

    @property
    def step_count(self) -> int:
        """The steps that have finished."""
        return self._progress.steps

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._progress.epoch

    @property
    def step_in_epoch(self) -> int:
        """The steps of the current epoch that have finished."""
        return self._progress.epoch_steps

    @property
    def last_loss(self) -> float | None:
        """The loss of the latest finished step, or None before the first."""
        return self.history.losses[-1] if self.history.losses else None

    @property
    def elapsed(self) -> float:
        """Seconds spent training, with validation and callbacks."""
        return self._spent + (time.perf_counter() - self._since if self._since else 0.0)

    @property
    def timing(self) -> Timing:
        """Statistics of the step times: ``history.timing``."""
        return self.history.timing

    def stop(self) -> None:
        """End the run after the steps that have started. The epoch so far counts as a short one."""
        self._is_stopping = True

    def state_dict(self) -> dict[str, Any]:
        """Return the whole run, as nested tensors and JSON values that `lg.save` takes. Nothing is fetched."""
        return self._state() | {
            "callback_attributes": self._attributes.changed(self.callbacks, self._saved_ids()),
            "adjustments": self._changes.so_far(self._roots()) if self._changes else {},
        }

    def _track_changes(self) -> HyperparameterChanges:
        """The changes of hyperparameters since the first call of this."""
        self._changes = self._changes or HyperparameterChanges(self._roots())
        return self._changes

    def _state(self) -> dict[str, Any]:
        """All but the attributes of callbacks and modules."""
        return {
            **{
                name: None if component is None else component.state_dict()
                for name, component in self._components().items()
            },
            "metrics": [metric.state_dict() for metric in self.metrics],
            "callbacks": [callback.state_dict() for callback in self._stateful_callbacks()],
            "position": self._progress._asdict(),
            "history": {"losses": list(self.history.losses), "epochs": copy.deepcopy(self.history.epochs)},
            "random": STREAM.state_dict(),
            "elapsed": self.elapsed,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a run from its `state_dict`, random numbers included. On an error, nothing changes."""
        before, state = self.state_dict(), upgrade(state)
        if missing := [name for name in before if name not in state]:
            raise ArgumentError(f"this is not the state of a {type(self).__name__}: it lacks {', '.join(missing)}")
        for name in self._components():
            if (state[name] is None) != (before[name] is None):
                sides = ("this run", "the state") if state[name] is None else ("the state", "this run")
                raise ArgumentError(f"{sides[0]} has a {name.replace('_', ' ')}, and {sides[1]} has none")
        for name, kind in (("metrics", "metrics"), ("callbacks", "callbacks that keep state")):
            if len(state[name]) != len(before[name]):
                raise ArgumentError(f"the state has {len(state[name])} {kind}, and this run {len(before[name])}")
        try:
            self._load_all(state)
        except BaseException:
            self._load_all(before)
            raise

    def _go_back(self, state: Mapping[str, Any], attributes: ContentsSnapshot) -> None:
        """Load an earlier state of this `fit`, callbacks too. What it does not name is as it was when that began."""
        self._track_changes().undo(self._roots())
        attributes.restore()
        self._load_all(state)
        self._attributes.begin(self.callbacks, self._saved_ids)

    def _load_all(self, state: Mapping[str, Any]) -> None:
        self._load(state)
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            callback.load_state_dict(saved)
        self._attributes.load(self.callbacks, state["callback_attributes"])
        self._track_changes().load(self._roots(), state["adjustments"])
        self._spent += state["elapsed"] - self.elapsed

    def _load(self, state: Mapping[str, Any]) -> None:
        for name, component in self._components().items():
            if component is not None:
                component.load_state_dict(state[name])
        for metric, saved in zip(self.metrics, state["metrics"], strict=True):
            metric.reset()  # it may be what makes the containers that the state fills
            metric.load_state_dict(saved)
        for callback, saved in zip(self._stateful_callbacks(), state["callbacks"], strict=True):
            if isinstance(callback, EMA):  # steps change it, not hooks, so it goes back even when callbacks do not
                callback.load_state_dict(saved)
                callback._attach(self)
        self._progress = Progress(**state["position"])
        self.history.losses[:] = state["history"]["losses"]
        self.history.epochs[:] = map(dict, state["history"]["epochs"])
        STREAM.load_state_dict(state["random"])

    def _roots(self) -> Roots:
        return {"model": self.model, "run": self}

    def _components(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return parts | {"loss_scale": self._loss_scale}

    def _saved_ids(self) -> set[int]:
        """The ids of the objects that the run's own state covers, and that a callback may refer to."""
        modules = () if self.model is None else self.model.modules()
        groups, history = self.optimizer.param_groups, self.history
        parts = [self, *self._components().values(), *modules, *self._weights().values(), *self.metrics]
        parts += members(self.scheduler)
        return set(map(id, [*parts, *self.callbacks, groups, *groups, history, history.losses, history.epochs]))

    def _weights(self) -> dict[str, Tensor]:
        """The model's tensors, and any others that the optimizer trains."""
        named = {} if self.model is None else dict(self.model._named_tensors())
        known = set(named.values())
        return named | {f"optimizer {i}": p for i, p in enumerate(self.optimizer._parameters()) if p not in known}

    def _stateful_callbacks(self) -> list[Callback]:
        """Those that define `state_dict`. The others can be added or dropped between one process and the next."""
        return [callback for callback in self.callbacks if type(callback).state_dict is not Callback.state_dict]

    def _averagers(self) -> list[EMA]:
        return [callback for callback in self.callbacks if isinstance(callback, EMA)]

    def _step_tensors(self) -> list[Tensor]:
        """Those that a step changes, besides the model's, the optimizer's and the metrics'."""
        averages = (tensor for ema in self._averagers() for tensor in ema._tensors())
        return [*(self._loss_scale.tensors() if self._loss_scale else ()), *averages]

    @contextmanager
    def _training(self, total_steps: int | None) -> Iterator[None]:
        self.total_steps, self._is_stopping, self._since = total_steps, False, time.perf_counter()
        self._track_changes()
        unfinished: list[Callback] = []
        try:
            for callback in self.callbacks:
                unfinished.append(callback)
                callback.on_train_begin(self)
            self._attributes.begin(self.callbacks, self._saved_ids)
            yield
            while unfinished:
                unfinished.pop(0).on_train_end(self)
        finally:
            self._spent, self._since = self.elapsed, 0.0
            for callback in unfinished:
                callback.on_train_abort(self)

    def _call_hooks(self, hook: str) -> None:
        if self._hook_caller:
            self._hook_caller(hook)
        else:
            for callback in self.callbacks:
                getattr(callback, hook)(self)

    def _begin_epoch(self) -> None:
        if not self._progress.epoch_steps:
            for metric in self.metrics:
                metric.reset()
        if not self._progress.is_begun:
            self._call_hooks("on_epoch_begin")
            self._progress = self._progress._replace(is_begun=True)
        self._step_began = time.perf_counter()

    def _end_epoch(self, is_whole: bool, validated: Mapping[str, float]) -> None:
        """A short last epoch gets a record too, which is replaced if the run goes on."""
        progress = self._progress
        if progress.rows:
            record = {"loss": total_loss(progress.totals), **compute_metrics(self.metrics)}
            self.history.epochs[progress.epoch :] = [record | {f"val_{name}": v for name, v in validated.items()}]
            self._call_hooks("on_epoch_end")
        if not is_whole:
            return
        before = Snapshot(scheduler=self.scheduler)

        def advance() -> None:
            before.restore()
            if self.scheduler_interval == "epoch" and progress.rows:
                figures = self.history.epochs[-1]
                self._step_scheduler(figures.get("val_loss", figures["loss"]))
            self._progress = Progress(progress.steps, progress.epoch + 1)

        run_uninterrupted(advance)

    def _step_scheduler(self, loss: float | None = None) -> None:
        for scheduler in members(self.scheduler):
            scheduler.step(*[loss] * follows_loss(scheduler))

    def _scheduler_follows_loss(self) -> bool:
        return any(map(follows_loss, members(self.scheduler)))

    def _snapshot(self) -> Snapshot:
        scheduler = self.scheduler if self.scheduler_interval == "step" else None
        return Snapshot(self.model, self.metrics, scheduler, self._step_tensors())

    def _zero_grad(self) -> None:
        if self.model is not None:
            self.model.zero_grad()  # of parameters that the optimizer leaves alone, too: they would pile up
        self.optimizer.zero_grad()

    def _check_options(self) -> None:
        expected = [(self.optimizer, Optimizer), *((item, Metric) for item in self.metrics)]
        expected += [*((item, Callback) for item in self.callbacks), *[(self.model, Module)] * (self.model is not None)]
        for item, kind in expected:
            if not isinstance(item, kind):
                raise UnsupportedTypeError(f"{type(self).__name__} wants an instance of {kind.__name__}, not {item!r}")
        if not isinstance(self.optimizer, LBFGS):
            check_step_is_built_in(self.optimizer, type(self).__name__)
        own_loss = [metric for metric in self.metrics if isinstance(metric, Loss) and metric.function is None]
        names = ["loss", *(metric.name for metric in self.metrics if metric not in own_loss)]
        if len(set(names)) < len(names):
            raise ArgumentError(f"the figures {names} need names that differ; set each metric's name")
        if self.scheduler_interval not in ("epoch", "step"):
            raise ArgumentError(f"scheduler_interval is 'epoch' or 'step', not {self.scheduler_interval!r}")
        if self.clip_grad_norm is not None and not self.clip_grad_norm > 0:
            raise ArgumentError(f"clip_grad_norm must be positive or None, not {self.clip_grad_norm!r}")
        for scheduler in members(self.scheduler):
            groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [None])
            if not set(map(id, groups)) <= set(map(id, self.optimizer.param_groups)):
                raise ArgumentError(f"{scheduler!r} is not a scheduler of this run's optimizer")
            if follows_loss(scheduler) and scheduler.mode != "min":
                raise ArgumentError(
                    "a run gives ReduceLROnPlateau its loss, so the mode must be 'min'; "
                    "to follow another figure, step it in a callback's on_epoch_end instead"
                )


def upgrade(state: Mapping[str, Any]) -> dict[str, Any]:
    """A saved state as a run goes on from it: with its last step's weights, and what the first release did not save.

    That release's `state_dict` lacks all of `lacking`. The loader's values are its defaults.
    """
    lacking = {"callback_attributes": {}, "adjustments": {}, "loader": {"seed": 0, "lanes": 32}}
    upgraded = {**lacking, **state, **state.get("last_step", {})}
    if "loss" in (position := dict(state.get("position", {}))):  # it was summed over the rows
        position["totals"] = as_mean(position.pop("loss"), position["rows"])
        upgraded["position"] = position
    return upgraded


def check_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")


def pending_tensors(metrics: Sequence[Metric]) -> list[Tensor]:
    """The metrics' tensors that have yet to be computed. A parameter that a metric refers to is not its own."""
    tensors = (value for value in walk(metrics, set()) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor._node.payload is None and not tensor._node.owner]


def compute_metrics(metrics: Sequence[Metric]) -> dict[str, float]:
    return {metric.name: float(metric.compute()) for metric in metrics}
