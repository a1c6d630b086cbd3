"""Limited-memory BFGS, optionally within bounds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from locograd._base.errors import ArgumentError
from locograd._base.progress import ProgressIndicator
from locograd._graph import Node
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.random_stream import STREAM
from locograd.optim._lbfgs.descent import Descent, Progress
from locograd.optim._lbfgs.history import CurvatureHistory
from locograd.optim._lbfgs.vectors import Bounds, compute_vectors, to_accumulator_dtype
from locograd.optim._optimizer import MASTER, Optimizer, load_state_entry
from locograd.optim._update import run_uninterrupted


class LBFGS(Optimizer):
    """Limited-memory BFGS. All its vectors stay on the locales, chunked like the parameters.

    Unlike PyTorch's, it takes `bounds`, adapts to the scale of the loss and of the parameters, backs away from a trial
    step that fails, and has a `stop_reason`. Its `state_dict` has a layout of its own.

    Parameters
    ----------
    params : iterable of Tensor
    lr : float
        The step length, or with a line search the first one tried.
    max_iter, max_eval : int
        The most iterations, and calls of the closure, in one `step`. `max_eval` defaults to ``1.25 * max_iter``.
    tolerance_grad, tolerance_change : float
        A `step` ends when no gradient is larger, or when the loss or the parameters change by less. They are
        tightened for a loss that has always been below 1, and for parameters far from 1.
    history_size : int
        The history takes twice this many copies of the parameters.
    line_search_fn : None or "strong_wolfe"
    bounds : (low, high), optional
        Each None, a number, an array or tensor that broadcasts to every parameter, or a dict of those by
        parameter. The closure sees only values within them. With bounds, the line is always searched, and
        each element learns a scale of its own. Give ``(None, None)`` if the parameters' units differ.

    Examples
    --------
    >>> x = lg.zeros(2, requires_grad=True)
    >>> optimizer = lg.optim.LBFGS([x], bounds=(0, None))
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((x - [-1.0, 2.0]) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> first_loss = optimizer.step(closure)
    >>> x.compute().round(6)
    array([0., 2.])
    >>> optimizer.stop_reason
    'tolerance_grad'
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        bounds: tuple[Any, Any] | None = None,
    ) -> None:
        options = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, options)
        self._bounds = None if bounds is None else Bounds(bounds, self._parameters())
        self._progress = Progress(CurvatureHistory.empty(self.param_groups[0]["history_size"], self._parameters()))

    @property
    def stop_reason(self) -> str | None:
        """Why the latest `step` ended, or None if there was none.

        It found no more to gain at ``"tolerance_grad"``, ``"tolerance_change"`` or ``"rounding"``. Another step goes
        on after ``"max_iter"`` or ``"max_eval"``. It is stuck at ``"line_search"`` (the loss does not fall as its
        gradient says), ``"not_finite"`` (the trial steps fail) or ``"underflow"`` (of the gradient's square).
        """
        return self._progress.stop_reason

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ArgumentError("LBFGS moves all parameters as one vector, so it takes only one group")
        super().add_param_group(group)

    @step_scope
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run up to `max_iter` iterations, and give the loss from before them.

        `closure` clears the gradients, records the loss, calls `backward` and returns the loss. If the step
        raises, or is interrupted, the parameters and the history are as they were before it.
        """
        if closure is None:
            raise ArgumentError(
                "LBFGS.step needs a closure that clears the gradients, calls backward and gives the loss"
            )
        options, parameters = self.param_groups[0], self._parameters()
        self._check(options)
        before = [(parameter._node, parameter._grad) for parameter in parameters]
        progress, count = self._progress, self.step_count

        def roll_back() -> None:
            for parameter, (node, grad) in zip(parameters, before, strict=True):
                parameter._node, parameter._grad = node, grad
            self._advance(progress, count)

        try:
            descent = Descent(parameters, closure, options, self._bounds, progress)
            with ProgressIndicator("L-BFGS", options["max_iter"], "iteration") as indicator:
                descent.iterate(indicator.over(range(1, options["max_iter"] + 1)))
            self._advance(descent.progress, count + 1)
        except BaseException:
            run_uninterrupted(roll_back)
            raise
        STREAM.optimizer_steps += 1
        return descent.first_loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the options and the history, without the bounds. Nothing is fetched."""
        history, last = self._progress.history, self._progress.last
        state = {
            i: {**history.pairs(i), "last": [vector[i].detach() for vector in last or ()]}
            for i in range(len(self._parameters()))
        }
        for i, part in enumerate(history.diagonal or ()):
            state[i]["diagonal"] = [part.detach()]
        for i, part in enumerate(self._progress.peaks or ()):
            state[i]["peaks"] = [part.detach()]
        for i, master in self._progress.masters.items():
            state[i][MASTER] = [master.detach()]
        scalars: dict[str, float] = {
            "n_iter": self._progress.n_iter,
            "func_evals": self._progress.func_evals,
            "pairs": history.seen,
            "loss_scale": self._progress.loss_scale,
        }
        products = {"sy": history.sy.tolist(), "yy": history.yy.tolist(), "size": history.size}
        return super().state_dict() | {"state": state, "lbfgs": scalars | products}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the options and history of an `LBFGS` of the same parameters. On an error, nothing changes."""
        if "lbfgs" not in state_dict:
            raise ArgumentError("this is not the state of a locograd LBFGS")
        saved, parameters = state_dict["lbfgs"], self._parameters()
        by_number = {int(i): vectors for i, vectors in state_dict["state"].items()}
        if len(by_number) != len(parameters):
            raise ArgumentError(f"the state has {len(by_number)} parameters, and this optimizer {len(parameters)}")
        state = [
            {
                name: [load_state_entry(name, item, to_accumulator_dtype(parameter)) for item in items]
                for name, items in by_number[i].items()
            }
            for i, parameter in enumerate(parameters)
        ]
        sy, yy = (np.reshape(saved[name], [len(saved[name])] * 2) for name in ("sy", "yy"))
        history = replace(CurvatureHistory.empty(saved["size"], parameters), sy=sy, yy=yy, seen=saved["pairs"])
        last = None
        if state[0]["last"]:
            step, gradient = compute_vectors((), *([vectors["last"][i] for vectors in state] for i in range(2)))[1]
            last = (step, gradient)
        masters = {i: vectors[MASTER][0] for i, vectors in enumerate(state) if MASTER in vectors}
        if self._bounds and "diagonal" in state[0]:
            history = replace(
                history, diagonal=compute_vectors((), [vectors["diagonal"][0] for vectors in state])[1][0]
            )
        history = history.with_saved_pairs(state, parameters)
        progress = Progress(history, last, saved["n_iter"], saved["func_evals"], masters, saved.get("loss_scale", 0.0))
        if self._bounds and "peaks" in state[0]:
            progress = replace(progress, peaks=compute_vectors((), [vectors["peaks"][0] for vectors in state])[1][0])
        super().load_state_dict({**state_dict, "state": {}})
        self._advance(progress, self.step_count)

    def _advance(self, progress: Progress, step_count: int) -> None:
        self._progress, self.step_count = progress, step_count
        self.state = {self._parameters()[0]: {"n_iter": progress.n_iter, "func_evals": progress.func_evals}}

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        for name in ("max_iter", "max_eval", "history_size"):
            if not hasattr(options[name], "__index__") or options[name] < 1:
                raise ArgumentError(f"{name} must be a positive integer, not {options[name]!r}")
        if options["line_search_fn"] not in (None, "strong_wolfe"):
            raise ArgumentError(f"line_search_fn is None or 'strong_wolfe', not {options['line_search_fn']!r}")

    def _propose(self, only_if: Node | None) -> NoReturn:
        raise ArgumentError("LBFGS evaluates the loss many times a step; use a Trainer, or call step(closure)")
