"""Wherever Ctrl-C lands, every mode and setting is afterwards as it was before."""

import contextvars
import itertools
import random
import signal
import sys

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._base import progress
from locograd._plan import plan_for
from locograd._tensor.random_stream import STREAM
from tests.support import eventually


@pytest.fixture(autouse=True)
def _dropped_interrupts_stay_dropped(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)


def modes():
    names = ("grad_mode", "fixed_origin", "default_locales", "in_placeholders", "progress_counter")
    found = {variable.name: value for variable, value in contextvars.copy_context().items() if variable.name in names}
    usual = {
        "grad_mode": True,
        "fixed_origin": None,
        "default_locales": None,
        "in_placeholders": False,
        "progress_counter": None,
    }
    return usual | found, np.geterr(), STREAM.seed, len(STREAM._folded)


def interrupted_at(moment, action):
    """Python raises KeyboardInterrupt as it enters a function, or comes back from C. None if `action` ends first."""
    moments = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not interrupted_at.__code__ and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return True if next(moments) > moment else None  # Python drops one that lands in a finalizer


def assert_survives(action, state=modes, every=1):
    def sweep():
        action()  # so that all is imported
        before = state()
        for moment in itertools.count(0, every):
            if not (error := interrupted_at(moment, action)):
                return moment
            assert state() == before, f"interrupted at moment {moment}"  # while a notebook still holds the traceback
            del error
            assert state() == before

    assert contextvars.copy_context().run(sweep) > 0


def within(make):
    def action():
        with make():
            lg.is_grad_enabled()

    return action


BLOCKS = {
    "no_grad": within(lg.no_grad),
    "set_grad_enabled": within(lambda: lg.set_grad_enabled(False)),
    "a decorator": lambda: lg.no_grad()(lg.is_grad_enabled)(),
    "enable_grad": lambda: lg.no_grad()(within(lg.enable_grad))(),
    "on": within(lambda: lg.on(lg.locales()[0])),
    "another seed": within(lambda: STREAM.seeded(5)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_ends_wherever_it_is_interrupted(name):
    assert_survives(BLOCKS[name])


def test_a_tape_ends_wherever_it_is_interrupted():
    with lg.no_grad():
        assert_survives(within(lg.GradientTape))


def test_an_interrupted_profile_lets_the_next_one_begin():
    assert_survives(within(lg.profile), state=within(lg.profile))


def test_recording_planning_and_running_leave_no_mode_behind():
    w = lg.tensor([1.0, 2.0], requires_grad=True)

    def action():
        plan_for.cache_clear()
        w.grad = None
        (w * w).sum().backward()
        w.grad.compute()

    assert_survives(action, every=47)
    eventually(lambda: not progress._open)


def test_transforms_leave_no_mode_behind():
    x = lg.ones(2)
    with lg.no_grad():
        assert_survives(lambda: lg.grad(lambda a: (a * a).sum())(x), every=3)
    assert_survives(lambda: lg.scan(lambda carry, _: (carry + 1, None), x, length=2), every=3)


@pytest.mark.parametrize("verb", ["summary", "predict"])
def test_a_model_stays_in_training_mode(verb):
    model, x = nn.Sequential(nn.Dropout(), nn.Dropout().eval()), lg.ones((2, 2))
    trainer = lg.Trainer(model, lg.optim.SGD([nn.Parameter(1.0)], lr=0.1), nn.MSELoss())

    def state():
        return modes(), [(module.training, len(module._hooks_after)) for module in model.modules()]

    assert_survives(lambda: model.summary(x) if verb == "summary" else trainer.predict(x), state, every=2)


@pytest.mark.large
def test_real_interrupts_while_new_graphs_are_planned():
    w, moments, armed = lg.tensor([1.0, 2.0], requires_grad=True), random.Random(0), []

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    def plan_until_interrupted():
        armed.append(True)
        signal.setitimer(signal.ITIMER_PROF, moments.uniform(1e-4, 2e-3))
        while armed:
            plan_for.cache_clear()
            lg.explain(lg.grad(lambda a: lg.tanh(a * a).sum())(w))

    def storm():
        before = modes()
        for _ in range(500):
            try:
                plan_until_interrupted()
            except KeyboardInterrupt:
                assert modes() == before

    handler = signal.signal(signal.SIGPROF, interrupt)  # pytest's timeout has the alarm
    try:
        contextvars.copy_context().run(storm)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def test_blocks_nest_and_decorate():
    block = lg.no_grad()
    with block:
        with block, lg.enable_grad():
            assert lg.is_grad_enabled()
        assert not lg.is_grad_enabled()
    decorated = lg.set_grad_enabled(False)(lg.is_grad_enabled)
    assert (lg.is_grad_enabled(), decorated(), lg.is_grad_enabled()) == (True, False, True)
