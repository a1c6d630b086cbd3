"""Backward hooks and retained gradients: they run at every pass, or raise. test_hooks_peers compares with PyTorch."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._plan import plan_for
from tests.support import assert_same, values_of


def leaf():
    return lg.tensor([1.0, 2.0, 4.0], chunks=2, requires_grad=True)


def doubled_gradient(x):
    y = x * 1
    y.register_hook(lambda grad: 2 * grad)
    return y


def test_a_hook_follows_python_from_step_to_step_without_new_plans():
    x, plans = leaf(), []
    for factor in (2.0, 3.0, 5.0):
        y, x.grad = x * x, None
        y.register_hook(lambda grad, factor=factor: grad * factor)
        y.sum().backward()
        assert_same(x.grad, 2 * factor * np.array([1.0, 2, 4]))
        plans.append(plan_for.cache_info().misses)
    assert plans[0] == plans[-1]


def test_a_hook_sees_the_whole_gradient_though_a_count_from_the_data_divides_the_loss():
    y = leaf() * np.array([1, np.nan, 1])
    y.retain_grad()
    lg.nanmean(y).backward()
    assert_same(y.grad, [0.5, 0, 0.5])


def test_a_hook_on_a_scalar_is_called_once_with_the_gradient_of_all_its_uses():
    x, seen = leaf(), []
    total = x.sum()
    total.register_hook(lambda grad: seen.append(grad.item()) or grad * grad)
    ((x.detach() * total).sum() + 2 * total).backward()
    assert seen == [9]
    assert_same(x.grad, np.full(3, 81.0))


@pytest.mark.parametrize("divisor", [None, 4])
def test_a_loss_module_has_hooks_and_its_result_still_gives_way_to_its_value(divisor):
    x, module, seen = leaf(), nn.MSELoss(reduction="sum"), []
    module.register_full_backward_pre_hook(lambda _, grad_output: (2 * grad_output[0],))
    module.register_full_backward_hook(lambda _, grad_input, grad_output: seen.append(grad_input[0]))
    loss = module(x, lg.zeros(3))
    (loss / divisor if divisor else loss).backward()
    optim.SGD([x], lr=1).step()
    (gradient,) = seen
    assert_same(gradient, 4 * np.array([1.0, 2, 4]) / (divisor or 1))
    assert_same(x.detach(), [1, 2, 4] - gradient.compute())
    assert (loss.item(), loss._node.inputs) == (21, ())


def test_a_hook_that_refers_to_its_tensor_is_freed():
    y = leaf() * 2
    y.register_hook(lambda grad, mask=y > 0: grad * mask)
    node = weakref.ref(y._node)
    del y
    gc.collect()
    assert node() is None


def test_grad_calls_hooks_once_and_the_other_transforms_refuse_them():
    calls, w = [], lg.tensor(1.0, requires_grad=True)

    def norm(x, hook):
        x.register_hook(hook)
        return lg.sqrt((w * x * x).sum())

    assert_same(lg.grad(norm)(np.array([3.0, 4]), calls.append).detach(), [0.6, 0.8])
    assert len(calls) == 1
    assert_same((replaced := lg.grad(norm)(np.array([3.0, 4]), lambda grad: -grad)).detach(), [-0.6, -0.8])
    with pytest.raises(lg.LocogradError, match="cannot be differentiated again"):
        replaced.sum().backward()
        w.grad.compute()
    for attempt in (lambda: lg.jvp(doubled_gradient, (1.0,), (1.0,)), lambda: lg.jacrev(doubled_gradient)(np.ones(2))):
        with pytest.raises(lg.LocogradError, match="hooks and retain_grad work with"):
            attempt()


@pytest.mark.parametrize("transform", [lg.jit, lg.vmap, lg.checkpoint, lambda f: lambda x: lg.map_blocks(f, x)])
def test_a_function_that_is_replayed_refuses_hooks(transform):
    with pytest.raises(lg.LocogradError, match="backward hook"):
        transform(doubled_gradient)(leaf())


def test_a_jitted_backward_refuses_a_hook_that_came_after_its_recording():
    x = leaf()
    step = lg.jit(lambda: (x * x).sum().backward())
    step(), step()
    with x.register_hook(print), pytest.raises(TypeError, match="backward hook"):
        step()
    step()
    assert_same(x.grad, [6.0, 12, 24])


def test_hooks_work_around_a_jitted_function():
    x = leaf()
    y = lg.jit(lambda x: x * x)(doubled_gradient(x))
    y.register_hook(lambda grad: 3 * grad)
    y.sum().backward()
    assert_same(x.grad, [12.0, 24, 48])


def test_a_hook_that_would_miss_a_gradient_is_refused():
    kept = []

    def both(x):
        kept.append(hidden := x * x)
        return hidden, lg.sin(hidden)

    (size := abs(leaf())) ** 2
    for tensor in (lg.checkpoint(both)(leaf())[0], kept[0], lg.jit(both)(leaf())[0], size):
        with pytest.raises(lg.LocogradError, match="would miss"):
            tensor.retain_grad()


def test_bad_hooks_are_named():
    with pytest.raises(lg.LocogradError, match="requires no gradient"):
        lg.ones(2).register_hook(print)
    with pytest.raises(lg.LocogradError, match="only a leaf"):
        (leaf() * 2).register_post_accumulate_grad_hook(print)
    with pytest.raises(TypeError, match="a hook is a function"):
        leaf().register_hook(3)
    (x := leaf()).register_hook(lambda grad: grad[:2])
    with pytest.raises(lg.ShapeError, match=r"shape \(2,\) for a tensor of shape \(3,\)"):
        x.sum().backward()


def test_copies_have_no_hooks():
    (x := leaf()).register_hook(lambda grad: 0 * grad)
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        other.sum().backward()
        assert_same(other.grad, np.ones(3))


def fit(model, loss=nn.functional.mse_loss, **options):
    random = np.random.default_rng(0)
    loader = lg.DataLoader(random.normal(size=(32, 3)), random.normal(size=(32, 2)), batch_size=4)
    lg.Trainer(model, optim.SGD(model.parameters(), 0.1), loss, progress=False, **options).fit(loader, epochs=1)
    return values_of(model)


@pytest.mark.parametrize("jit", [False, True])
def test_a_trainer_calls_a_hook_at_every_step_from_the_one_after_it_is_added(jit, anywhere):
    model, calls, frozen = nn.Linear(3, 2), [], []

    class Freeze(lg.callbacks.Callback):
        def on_step_end(self, run):
            if len(run.history.losses) == 4:
                model.bias.register_hook(lambda grad: calls.append(0) or 0 * grad)
                frozen.append(model.bias.detach().compute())

    assert_same(fit(model, jit=jit, callbacks=[Freeze()])["bias"], frozen[0])
    assert len(calls) == 4


def test_a_trainer_calls_hooks_on_activations_or_refuses_them():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    model[1].register_full_backward_hook(lambda module, grad_input, grad_output: (0 * grad_input[0],))
    before = values_of(model)
    assert_same(fit(model, accumulate=2)["0.weight"], before["0.weight"])
    with pytest.raises(TypeError, match="Turn jit off"):
        fit(model, jit=True)
    with pytest.raises(lg.LocogradError, match="rebuilds this loss"):
        fit(nn.Linear(3, 2), lambda *pair: doubled_gradient(nn.functional.mse_loss(*pair)), accumulate=2)
