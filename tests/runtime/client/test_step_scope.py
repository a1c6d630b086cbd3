"""The garbage collector's threshold and the unraisable hook are changed only while a step runs or is planned."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import locograd as lg
from locograd import _plan, nn, optim
from locograd._runtime.client.step_scope import step_scope
from tests.runtime.test_interrupts import assert_survives


def settings():
    return gc.get_threshold(), sys.unraisablehook


def step_that_calls(function):
    weight = lg.ones(2, requires_grad=True)

    def closure():
        function()
        weight.sum().backward()

    optim.SGD([weight], lr=0.1).step(closure)


def test_an_optimizer_step_collects_less_often_and_then_restores_the_settings():
    before, seen = settings(), []
    step_that_calls(lambda: seen.append(gc.get_threshold()))
    assert seen[0][0] > 10 * before[0][0] and settings() == before
    with pytest.raises(ZeroDivisionError):
        step_that_calls(lambda: 1 / 0)
    assert settings() == before


def test_a_trainer_does_too():
    before, seen = settings(), []

    def loss(outputs, targets):
        seen.append(gc.get_threshold()[0])
        return nn.functional.mse_loss(outputs, targets)

    model, x = nn.Linear(1, 1), np.ones((4, 1), "float32")
    lg.Trainer(model, optim.SGD(model.parameters()), loss, progress=False).fit(
        lg.DataLoader(x, x, batch_size=2), steps=2
    )
    assert seen[-1] > 10 * before[0][0] and settings() == before


def test_a_programs_own_settings_stay(monkeypatch):
    before, reports = gc.get_threshold(), []
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # to have it restored
    try:
        step_that_calls(lambda: (gc.set_threshold(900), setattr(sys, "unraisablehook", reports.append)))
        assert settings() == ((900, *before[1:]), reports.append)
        assert step_scope(gc.get_threshold)()[0] == 900
    finally:
        gc.set_threshold(*before)


def test_the_last_thread_to_end_its_step_restores_the_settings():
    before, has_begun, may_end = settings(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:

        @step_scope
        def first():
            second = thread.submit(step_scope(lambda: (has_begun.set(), may_end.wait(60))))
            assert has_begun.wait(60)
            return second, settings()

        second, during = first()
        after_first = settings()
        may_end.set()
        second.result()
    assert before != during == after_first and settings() == before


def test_the_settings_are_restored_wherever_ctrl_c_lands():
    assert_survives(step_scope(list), settings)


def test_planning_collects_less_often_and_leaves_it_to_the_program_whether_at_all(monkeypatch):
    before, seen, schedule = settings(), [], _plan.schedule

    def meanwhile(*arguments):
        seen.append((gc.isenabled(), gc.get_threshold()[0] > 10 * before[0][0]))
        gc.disable()  # as another thread might
        return schedule(*arguments)

    monkeypatch.setattr(_plan, "schedule", meanwhile)
    _plan.plan_for.cache_clear()
    try:
        lg.explain(lg.ones(2) + 1)
        assert seen == [(True, True)] and not gc.isenabled() and settings() == before
    finally:
        gc.enable()


class FailsToFinalize:
    def __init__(self, error):
        self.error = error

    def __del__(self):
        raise self.error


def test_a_ctrl_c_that_lands_in_a_finalizer_is_not_lost():
    with pytest.raises(KeyboardInterrupt):
        step_that_calls(lambda: FailsToFinalize(KeyboardInterrupt))
        for _ in range(1000):
            time.sleep(0.01)


def test_other_errors_in_finalizers_reach_the_programs_hook(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    step_that_calls(lambda: FailsToFinalize(ValueError))
    assert reports == [ValueError]


def test_between_steps_no_finalizer_runs_in_which_ctrl_c_would_be_lost(anywhere):
    model, x, called = nn.Linear(2, 2), lg.ones((4, 2), chunks={0: 2}), []
    optimizer = optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (output := model(x)).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
    del output  # and with it the parameters' last values
    sys.setprofile(None)
    assert called == []
