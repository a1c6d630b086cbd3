"""A real Jupyter kernel, used as people use one: code is redefined, cells are interrupted, clusters restarted."""

import pytest

pytestmark = [pytest.mark.notebooks, pytest.mark.timeout(600)]

SET_UP = """
import time
import numpy as np
import locograd as lg
from locograd import nn, optim

class Slow(lg.Op):
    signature = "...->..."
    def __init__(self, seconds):
        self.seconds = seconds
    def forward(self, xp, x):
        time.sleep(self.seconds)
        return x

def trainer_of(model):
    return lg.Trainer(model, optim.Adam(model.parameters(), lr=0.01), nn.functional.mse_loss)

def new_loader():
    data = np.random.default_rng(0).normal(size=(64, 3))
    return lg.DataLoader(data, data.sum(1, keepdims=True), batch_size=16, shuffle=True)

loader = new_loader()
client = lg.local_cluster(2)
"""
DEFINITIONS = """
class Scale(lg.Op):
    signature = "...->..."
    def forward(self, xp, x):
        return {0} * x
    def backward(self, grad, out, x):
        return {0} * grad

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(np.ones(4))
    def forward(self, x):
        return Scale()(x * self.w) + {0}

def loss(output, target):
    return {0} * (output - target).mean()

assert Scale()(lg.ones(4, chunks=2)).tolist() == [{0}] * 4
net = Net()
run = lg.Trainer(net, optim.SGD(net.parameters(), lr=1.0), loss)
history = run.fit(lg.DataLoader(np.ones((8, 4)), np.zeros((8, 4)), batch_size=8), steps=1)
assert history.losses == [2 * {0} ** 2] and net.w.tolist() == [1 - {0} ** 2 / 4] * 4
"""
SHOW_LOSS = """
try:
    {}.compute()
except lg.LocaleLostError as error:
    print(error)
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, interrupt_at=None, raises=None):
        """What the cell showed. It is interrupted once it has shown `interrupt_at`."""
        printed = []

        def hear(message):
            nonlocal interrupt_at
            content = message["content"]
            if text := content.get("text") or content.get("data", {}).get("text/plain"):
                printed.append(text)
                if interrupt_at and interrupt_at in printed[-1]:
                    interrupt_at = None
                    self.manager.interrupt_kernel()

        options = {"output_hook": hear, "timeout": 200, "stop_on_error": False}
        reply = self.client.execute_interactive(code, **options)["content"]
        assert reply.get("ename") == raises, "\n".join([*printed, *reply.get("traceback", [])])
        return "".join(printed)

    def interrupt(self, code, once_shown):
        return self.run(code, once_shown, raises="KeyboardInterrupt")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=200, cwd=tmp_path_factory.mktemp("kernel"))
    try:
        kernel = Kernel(manager, client)
        kernel.run(SET_UP)
        yield kernel
        kernel.run("client.close()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_redefined_ops_modules_and_losses_take_effect_on_the_workers(kernel):
    for factor in (2, 3, 2):
        kernel.run(DEFINITIONS.format(factor))


def test_an_op_follows_the_functions_and_globals_of_other_cells(kernel):
    kernel.run("""
class Shifted(lg.Op):
    signature = "...->..."
    def forward(self, xp, x):
        return helper(x) + offset
""")
    for factor, offset in ((2, 0), (3, 0), (3, 1), (2, 0)):
        kernel.run(f"helper, offset = (lambda x: {factor} * x), {offset}")
        kernel.run(f"assert Shifted()(lg.ones(4, chunks=2)).tolist() == [{factor + offset}] * 4")


def test_an_interrupted_computation_leaves_the_same_workers_free(kernel):
    kernel.run("held, before = lg.arange(4, chunks=2).persist(), [at.address for at in lg.locales()]")
    kernel.interrupt("Slow(0.5)(lg.arange(2000.0, chunks=1)).sum().compute()", "computing:")  # 500 s of work
    kernel.run("assert held.sum().item() == 6 and [at.address for at in lg.locales()] == before")


def test_an_interrupted_fit_goes_on_to_the_same_weights(kernel):
    kernel.run("lg.random.seed(0); trainer, loader = trainer_of(nn.Linear(3, 1)), new_loader()")
    kernel.run("trainer.loss = lambda y, t: nn.functional.mse_loss(y, Slow(0.1)(t))")
    kernel.interrupt("trainer.fit(loader, epochs=10_000)", "training:")
    kernel.run("""
steps = trainer.step_count + 3
trainer.fit(loader, steps=steps)
lg.random.seed(0)
(unbroken := trainer_of(nn.Linear(3, 1))).fit(new_loader(), steps=steps)
np.testing.assert_allclose(trainer.history.losses, unbroken.history.losses, rtol=1e-5)
np.testing.assert_allclose(trainer.model.weight.compute(), unbroken.model.weight.compute(), rtol=1e-5)
""")


def test_a_model_outlives_its_cluster_and_what_does_not_says_why(kernel):
    kernel.run("""
(trainer := trainer_of(nn.Linear(3, 1))).fit(loader, epochs=1)
lazy = lg.arange(4, chunks=2)
held = lazy.persist()
client.close()
""")
    kernel.interrupt("Slow(0.5)(lg.arange(2000.0, chunks=1)).sum().compute()", "computing:")  # with no cluster
    kernel.run("client = lg.local_cluster(2)")
    kernel.run("assert lazy.sum().item() == 6 and len(trainer.fit(loader, epochs=2).losses) == 8")
    assert "cluster that held it was closed" in kernel.run(SHOW_LOSS.format("held"))


def test_restarted_workers_take_new_work_and_lost_weights_say_so(kernel):
    kernel.run("(trainer := trainer_of(nn.Linear(3, 1))).fit(loader, epochs=1); client.restart()")
    kernel.run("assert len(trainer_of(nn.Linear(3, 1)).fit(loader, epochs=1).losses) == 4")
    assert "saved state" in kernel.run(SHOW_LOSS.format("trainer.model.weight"))
