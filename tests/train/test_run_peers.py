"""Runs that PyTorch's loader feeds, that its averaged model checks, and whose logs TensorBoard reads."""

import numpy as np
import pytest

from locograd.callbacks import EMA, TensorBoardLogger
from tests.support import assert_same, values_of
from tests.train.regression import X, Y, loader, trainer_of

pytestmark = pytest.mark.peers


def test_pytorchs_loader_gives_pytorchs_losses_and_averaged_weights(torch):
    data, swa = torch.utils.data, torch.optim.swa_utils
    batches = data.DataLoader(data.TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=5)
    trainer, losses = trainer_of(callbacks=[ema := EMA(0.7)]), []
    model = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Linear(6, 2))
    model.double().load_state_dict({name: torch.tensor(value) for name, value in values_of(trainer.model).items()})
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7))
    for x, y in [*batches] * 2:
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        averaged.update_parameters(model)
        losses.append(loss.item())
    np.testing.assert_allclose(trainer.fit(batches, epochs=2).losses, losses, rtol=1e-10)
    for name, value in averaged.module.state_dict().items():
        assert_same(ema.averages[name].compute(), value.numpy(), 1e-10)


def test_pytorchs_loaders_without_a_length_or_with_a_sampler_resume(torch, tmp_path):
    data = torch.utils.data

    class Rows(data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    pairs = list(Rows())
    shuffled = data.DataLoader(pairs, 5, sampler=data.DistributedSampler(pairs, num_replicas=1, rank=0))
    for number, batches in enumerate([data.DataLoader(Rows(), 5), shuffled]):
        trainer_of(checkpoint=tmp_path / str(number)).fit(batches, steps=7)
        resumed = trainer_of(checkpoint=tmp_path / str(number)).fit(batches, epochs=2)
        assert (resumed, resumed.timing.count) == (trainer_of().fit(batches, epochs=2), 3)
    assert shuffled.sampler.epoch == 1


def test_tensorboard_reads_each_value_once_though_the_run_is_resumed_as_it_watches(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    watching = EventAccumulator(str(logs := tmp_path / "logs"))
    for steps in (130, 150):
        trainer = trainer_of(callbacks=[TensorBoardLogger(logs)], checkpoint=tmp_path / "run")
        history = trainer.fit(loader(1), steps=steps, validation=loader(23))
        expected = {f"epoch/{name}": [figures[name] for figures in history.epochs] for name in ("loss", "val_loss")}
        for reader in (watching.Reload(), EventAccumulator(str(logs)).Reload()):
            read = {tag: [(x.step, x.value) for x in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
            wanted = expected | {"step/loss": history.losses}
            assert read == {tag: list(enumerate(np.float32(values).tolist(), 1)) for tag, values in wanted.items()}
