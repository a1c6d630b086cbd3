"""`vjp`, `has_aux`, `custom_vjp`, `cond`, `while_loop` and `fixed_point`, against closed forms."""

from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.support import assert_same

A = np.array([0.7, 30.0, 3.0, 200.0])


def test_vjp_and_aux_pass_gradients_on_only_to_what_is_outside():
    w = lg.tensor(2.0, requires_grad=True)
    result, pullback, aux = lg.vjp(lambda p: ({"b": p[0] * p[1], "a": p[0]}, [p[0], "x"]), (A, 3.0), has_aux=True)
    [(in_a, in_b)] = pullback({"a": A, "b": np.ones(4)})
    assert_same(in_a, A + 3)
    assert_same(in_b, A.sum())
    assert aux[1] == "x" and not any(t.requires_grad for t in (aux[0], result["a"], in_a))
    with pytest.raises(lg.ShapeError, match="cotangents of shapes"):
        pullback({"a": A, "b": 1.0})
    (value, aux), slope = lg.value_and_grad(lambda x: (x * lg.stop_gradient({"x": x})["x"], x * w), has_aux=True)(3.0)
    aux.backward()
    assert [t.item() for t in (value, slope, w.grad)] == [9, 3, 3]
    with pytest.raises(lg.ShapeError, match="must give a pair"):
        lg.grad(lg.sin, has_aux=True)(1.0)


@lg.custom_vjp
def exp(x, rate=2.0):
    return lg.exp(rate * lg.stop_gradient(x))


exp.defvjp(lambda x, rate: (exp(x, rate), (x, rate)), lambda saved, g: (g * saved[1] * exp(*saved), None))


def test_a_custom_rule_holds_under_every_transform():
    x = lg.tensor(A / 100, chunks=3)
    y = np.exp(A / 50)
    assert_same(lg.vmap(lg.grad(exp))(x), 2 * y)
    assert_same(lg.jit(lg.grad(lambda x: lg.vmap(exp)(x).sum()))(x), 2 * y)
    assert_same(lg.jacfwd(lg.grad(lambda x: exp(x).sum()))(x), np.diag(4 * y))
    assert_same(lg.grad(lambda x: lg.scan(lambda c, x: (c + exp(x), None), 0.0, x)[0])(x), 2 * y)
    shared = lg.grad(lambda x: lg.vmap(exp, (None, 0))(x, np.array([1.0, 3.0])).sum())(0.5)
    assert_same(shared, np.exp(0.5) + 3 * np.exp(1.5))
    with pytest.raises(lg.LocogradError, match="beyond order 3"):
        lg.grad(lg.grad(lg.grad(lg.grad(exp))))(1.0)


def test_a_custom_rule_follows_what_it_closes_over_and_drops_no_gradient():
    w = lg.tensor(2.0, requires_grad=True)
    f = lg.custom_vjp(lambda name, x: x * w, nondiff_argnums=[0])
    f.defvjp(lambda name, x: (x * w, None), lambda name, _, g: (g * w * len(name),))
    slope = lg.jit(lg.grad(lambda x: f("abc", x)))
    assert slope(1.0).item() == 6
    w.data = 5.0
    assert slope(1.0).item() == 15
    with pytest.raises(lg.LocogradError, match="closed over"):
        f("abc", lg.tensor(1.0, requires_grad=True)).backward()
    f.defvjp(lambda name, x: (x, None), lambda name, _, g: (g.sum(),))
    with pytest.raises(lg.ShapeError, match="gave the shapes"):
        lg.grad(lambda x: f("", x).sum())(A)


@pytest.mark.parametrize("wrap", [lambda f: f, lg.checkpoint, lg.vmap])
def test_a_rule_that_clips_sees_the_true_gradient(wrap):
    """A factor that needs a pass over the data is otherwise applied last."""
    clipped = lg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (lg.clip(g, -1, 1),))
    slope = lg.grad(lambda x: (wrap(clipped)(x) * A).sum() / (x > 0).sum())(lg.tensor(A, chunks=2))
    assert_same(slope, np.minimum(A / 4, 1))


noisy = lg.custom_vjp(lambda x: x)
noisy.defvjp(lambda x: (x, None), lambda _, g: (g * lg.random.uniform(),))


@pytest.mark.parametrize(
    "f",
    [
        noisy,
        lg.checkpoint(lambda x: x * lg.random.uniform()),
        partial(lg.map_blocks, lambda x: x * lg.random.uniform()),
    ],
    ids=["custom_vjp", "checkpoint", "map_blocks"],
)
def test_a_traced_function_draws_the_same_under_jit(f):
    def slopes(wrap):
        lg.random.seed(0)
        slope = wrap(lg.grad(lambda x: f(x).sum()))
        return np.array([slope(lg.ones(2, chunks=1)).compute() for _ in range(2)])

    assert_same(slopes(lg.jit), slopes(lambda f: f))


def test_cond_gives_one_branch_and_its_gradient():
    def f(x):
        return lg.cond(x > 0, lambda x: {"a": lg.log(x), "b": 1.0}, lambda x: {"b": 0.0, "a": x**3}, x)["a"]

    second = lg.grad(lg.grad(f))
    assert [second(2.0).item(), second(-1.0).item(), lg.jit(second)(-1.0).item()] == [-0.25, -6, -6]
    assert lg.vmap(second)(lg.tensor([2.0, -1.0])).tolist() == [-0.25, -6]
    assert lg.cond(lg.tensor(False), lg.linalg.inv, lambda m: m, lg.zeros((2, 2))).sum().item() == 0
    with pytest.raises(lg.ShapeError, match="one branch gives"):
        lg.cond(True, lg.sum, lg.exp, A)
    with pytest.raises(lg.ShapeError, match="one value"):
        lg.cond(A > 1, lg.exp, lg.exp, A)


def power_above(rate, limit, **options):
    return lg.while_loop(lambda s: s[1] < limit, lambda s: (s[0] + 1, s[1] * rate), (0, 1.0), **options)


def test_each_example_takes_its_own_steps(anywhere):
    steps = np.maximum(np.ceil(np.log(A) / np.log(1.3)), 0)  # from none to more than are unrolled
    limits = lg.tensor(A, chunks=3)
    count, value = lg.jit(lg.vmap(power_above, (None, 0)))(1.3, limits)
    assert_same(count, steps.astype(int))
    assert_same(value, 1.3**steps)
    slope = lg.vmap(lg.grad(lambda rate, limit: power_above(rate, limit)[1]), (None, 0))
    assert_same(slope(1.3, limits), steps * 1.3 ** (steps - 1))


def test_a_while_loop_has_second_derivatives_and_a_bound():
    second = lg.jit(lg.hessian(lambda rate, limit: power_above(rate, limit)[1]))
    assert [second(2.0, limit).item() for limit in (7.0, 0.5, 15.0)] == [12, 0, 48]
    rate = lg.tensor(2.0, requires_grad=True)
    power_above(rate, 100.0, max_steps=3)[1].backward()
    assert rate.grad.item() == 12
    table = lg.tensor(A)
    assert lg.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + table[s[0]]), (0, 0.0))[1].item() == A.sum()

    def in_scan(rate, **options):
        return lg.scan(lambda total, x: (total + power_above(rate, x, **options)[1], None), 0.0, np.array([3.0, 7.0]))[
            0
        ]

    assert lg.grad(in_scan)(2.0, max_steps=4).item() == 4 + 12
    with pytest.raises(ValueError, match="needs max_steps"):
        in_scan(2.0).item()


def test_a_loop_in_a_branch_that_is_not_taken_does_not_run():
    @lg.jit
    def doubled(x):
        return lg.while_loop(lambda y: y < 10, lambda y: 2 * y, x)

    def f(x):
        return lg.cond(x > 0, lambda: lg.cond(doubled(x) > 0, doubled, lg.exp, x), lambda: -x)

    assert [f(-1.0).item(), lg.jit(f)(-1.0).item(), doubled(3.0).item()] == [1, 1, 12]
    assert lg.vmap(lg.grad(f))(lg.tensor([3.0, -1.0, 0.0])).tolist() == [4, -1, -1]
    slope = lg.vmap(lambda a: lg.cond(a > 0, lg.grad(lambda a: root(a, maxiter=9)), lg.negative, a))
    assert_same(slope(np.array([-2.0, 4.0])), np.array([2, 0.25]), 1e-9)


ruled_sqrt = lg.custom_vjp(lambda x: lg.sqrt(x))
ruled_sqrt.defvjp(lambda x: (lg.sqrt(x), x), lambda x, g: (g / (2 * lg.sqrt(x)),))


class Sqrt(lg.Op):
    signature = "...->..."

    def forward(self, xp, x):
        return xp.sqrt(x)

    def backward(self, grad, out, x):
        return grad / (2 * out)


@pytest.mark.parametrize("sqrt", [ruled_sqrt, lg.jit(ruled_sqrt), Sqrt()], ids=["rule", "jitted rule", "op"])
def test_a_users_rule_gives_no_nan_where_its_result_is_not_used(sqrt):
    def branch(x):
        return lg.cond(x > 0, lambda: sqrt(x), lambda: -x)

    def loop(x):
        return lg.while_loop(lambda y: y > 0, lambda y: sqrt(y) - 2, x)

    assert lg.jit(lg.grad(branch))(-1.0).item() == -1
    assert lg.grad(lambda x: lg.vmap(branch)(x).sum())(np.array([-1.0, 4.0])).tolist() == [-1, 0.25]
    assert_same(lg.vmap(lg.grad(loop))(np.array([1.0, 9.0])), np.array([1 / 2, 1 / 12]))


def test_an_outside_solver_gives_no_nan_in_a_branch_that_is_not_taken():
    class Positive(lg.NumPyOp):
        signature = "n->n"

        def forward(self, x):
            return np.abs(x), np.where(x > 0, 1.0, np.nan)

        def backward(self, slope, grad):
            return (grad * slope,)

    gradient = lg.jit(lg.grad(lambda x: lg.cond(x[0] > 0, Positive(), lg.negative, x).sum()))
    assert [gradient(np.array([x])).item() for x in (-1.0, 1.0)] == [-1, 1]


def test_branches_and_examples_change_only_their_own_arguments():
    def change(state, step=1.0):
        for name in state:
            state[name] += step
        return state

    state = {"tensor": lg.ones(()), "array": np.ones(()), "number": 1.0}
    assert [x.item() for x in lg.cond(False, change, lambda state: state, state).values()] == [1, 1, 1]
    assert lg.vmap(change, (None, 0))({"a": state["tensor"]}, np.arange(2.0))["a"].tolist() == [1, 2]
    assert [float(x) for x in state.values()] == [1, 1, 1]


def root(a, **options):
    return lg.fixed_point(lambda x: (x + a / x) / 2, lg.ones_like(a), tol=1e-12, **options)


def test_a_fixed_point_has_implicit_derivatives(anywhere):
    matrix, b = np.array([[0.1, 0.2], [-0.05, 0.15]]), np.array([1.0, -2.0])

    def solve(b):
        return lg.fixed_point(lambda s: {"x": matrix @ s["x"] + b}, {"x": np.zeros(2)}, tol=1e-10)["x"]

    inverse = np.linalg.inv(np.eye(2) - matrix)
    leaf = lg.tensor(b, chunks=1, requires_grad=True)
    (1e-20 * solve(leaf)).sum().backward()
    assert_same(leaf.grad * 1e20, inverse.sum(0), 1e-9)
    assert_same(lg.jit(lg.jacfwd(solve))(b), inverse, 1e-9)


def test_a_fixed_point_composes_and_says_when_it_fails():
    a = lg.tensor(A, chunks=3)
    assert_same(lg.vmap(lg.grad(lg.grad(root)))(a), -0.25 * A**-1.5, 1e-9)
    assert_same(lg.hessian(lambda a: lg.vmap(root)(a).sum())(a), np.diag(-0.25 * A**-1.5), 1e-9)
    assert_same(lg.grad(lg.checkpoint(lambda a: root(a, maxiter=8)))(3.0), 0.5 / np.sqrt(3), 1e-9)
    assert_same(lg.vmap(root)(np.array([np.nan, 4.0])), np.array([np.nan, 2.0]))
    with pytest.raises(ValueError, match="did not converge"):
        root(a, maxiter=2).compute()
    with pytest.raises(ValueError, match="fixed_point maxiter"):
        lg.scan(lambda a, _: (root(a), None), 2.0, length=9)[0].compute()


@pytest.mark.parametrize(
    "loop",
    [
        lambda f, z: f(lg.scan(lambda z, _: (f(z), None), z, length=17)[0].detach()),
        lambda f, z: lg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, z))[1],
        lambda f, z: lg.fixed_point(f, z, tol=1e-2),
    ],
    ids=["detached scan", "while_loop", "fixed_point"],
)
def test_a_jitted_trainer_runs_the_loop_at_every_step(loop):
    class Model(nn.Linear):
        def forward(self, x):
            return loop(lambda z: x + 0.2 * (z @ self.weight + self.bias), lg.zeros_like(x))

    def losses(jit):
        lg.random.seed(0)
        model, x = Model(2, 2), np.random.default_rng(0).normal(size=(20, 2)).astype("float32")
        trainer = lg.Trainer(model, lg.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss(), jit=jit, progress=False)
        return trainer.fit(lg.DataLoader(x, -x, batch_size=4), epochs=1).losses

    np.testing.assert_allclose(losses(True), losses(False), rtol=1e-5)


def test_a_while_loop_tests_its_condition_once_a_step():
    seen = []

    class Noted(lg.Op):
        signature = "... -> ..."

        def forward(self, xp, x):
            seen.append(float(x))
            return x

    assert lg.while_loop(lambda x: Noted()(x) < 5, lambda x: 2 * x, 1.0).item() == 8
    assert seen == [1, 2, 4, 8]
