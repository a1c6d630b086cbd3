"""A tiny problem for the tests of training."""

import numpy as np

import locograd as lg
from locograd import nn, optim

X = np.random.default_rng(0).normal(size=(23, 3))
Y = X @ np.array([[1.0, -2.0], [0.5, 1.0], [-1.0, 0.3]])


def loader(batch_size, **options):
    return lg.DataLoader(X, Y, batch_size=batch_size, **options)


def network(dropout=0.0):
    lg.random.seed(1)
    return nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Dropout(dropout), nn.Linear(6, 2)).astype("float64")


def trainer_of(dropout=0.0, schedule=lambda optimizer: None, kind=lg.Trainer, **options):
    model = network(dropout)
    optimizer = optim.Adam(model.parameters(), 0.05)
    return kind(model, optimizer, nn.functional.mse_loss, scheduler=schedule(optimizer), progress=False, **options)


class Recorder(lg.callbacks.Callback):
    """Notes each hook, with the run's steps and epoch."""

    def __init__(self):
        self.heard = []
        for hook in ("train_begin", "epoch_begin", "step_end", "epoch_end", "train_end", "train_abort"):
            setattr(self, f"on_{hook}", lambda run, hook=hook: self.heard.append((hook, run.step_count, run.epoch)))
