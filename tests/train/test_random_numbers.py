"""A training run repeats no draw, and its saved state has all that later draws and shuffles depend on."""

import numpy as np

import locograd as lg
from locograd import nn, optim


def test_no_callback_draws_the_numbers_of_a_step():
    drawn = []

    def draw(*_):
        drawn.append(lg.random.uniform().item())

    class Drawing(lg.callbacks.Callback):
        on_train_begin = on_epoch_begin = on_step_end = on_epoch_end = on_train_end = draw

    def loss(outputs, targets):
        draw()
        return nn.functional.mse_loss(outputs, targets)

    model, x = nn.Linear(1, 1), np.ones((4, 1), "float32")
    for _ in range(2):
        trainer = lg.Trainer(model, optim.SGD(model.parameters()), loss, callbacks=[Drawing()], progress=False)
        trainer.fit(lg.DataLoader(x, x, batch_size=2), epochs=1)
        draw()
    assert len(set(drawn)) == len(drawn) >= 18


def test_a_resumed_run_shuffles_alike_though_another_optimizer_takes_steps_in_it():
    def new_loop():
        lg.random.seed(0)
        return lg.TrainingLoop(optim.SGD([w]), steps=4)

    def seeds_until(stop, loop):
        seeds = []
        for step in loop:
            seeds.append(lg.DataLoader(np.ones(4), batch_size=2, shuffle=True).seed)
            optim.NoOp().step()  # as a GAN's second optimizer would
            loop.step(w * w)
            if step + 1 == stop:
                loop.stop()
        return seeds

    w = lg.ones((), requires_grad=True)
    expected = seeds_until(4, new_loop())
    seeds = seeds_until(2, first := new_loop())
    state, second = first.state_dict(), new_loop()
    second.load_state_dict(state)
    assert seeds + seeds_until(4, second) == expected and len(set(expected)) == 4
