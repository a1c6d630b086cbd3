"""Training on iterables of batches other than a `DataLoader`."""

import numpy as np
import pytest

import locograd as lg
from tests.train.regression import Recorder, X, Y, loader, trainer_of
from tests.train.runs import At

BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 23, 5)]


class Stream:
    """It has no length, has an empty batch, and fills the same arrays again."""

    def __iter__(self):
        buffers = np.empty((5, 3)), np.empty((5, 2))
        for x, y in [*BATCHES, (X[:0], Y[:0])]:
            buffers[0][: len(x)], buffers[1][: len(x)] = x, y
            yield [buffer[: len(x)] for buffer in buffers]


class Miscounted(Stream):
    def __len__(self):
        return 2


class Rewinding:
    def __iter__(self):
        self.rest = iter(BATCHES)
        return self

    def __next__(self):
        return next(self.rest)


class Shuffled:
    """Its order comes from the epoch's number, and its noise from `lg.random`."""

    def set_epoch(self, epoch):
        self.order = np.random.default_rng(epoch).permutation(5)

    def __iter__(self):
        for x, y in map(BATCHES.__getitem__, self.order):
            yield x + lg.random.normal(size=x.shape), y


def assert_same_history(ours, theirs):
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-12)
    assert ours.epochs == [pytest.approx(figures, rel=1e-12) for figures in theirs.epochs]


def run_on(batches, **options):
    trainer = trainer_of(0.2, lambda o: lg.optim.lr_scheduler.StepLR(o, 1, 0.5), callbacks=[Recorder()], **options)
    for length in ({"steps": 2}, {"steps": 5 if options.get("accumulate") is None else 3}, {"epochs": 2}):
        trainer.fit(batches, validation=batches, **length)
    return trainer


@pytest.mark.parametrize(
    ("batches", "options"),
    [(BATCHES, {}), (Stream(), {"accumulate": 2}), (Miscounted(), {"jit": True}), (Rewinding(), {})],
)
def test_an_iterable_trains_as_a_loader_of_its_batches_does(batches, options):
    ours, theirs = run_on(batches, **options), run_on(loader(5), **options)
    assert_same_history(ours.history, theirs.history)
    assert ours.callbacks[0].heard == theirs.callbacks[0].heard


@pytest.mark.large
def test_a_batch_of_arrays_is_split_across_the_locales(client):
    chunks, expected, trainer = set(), trainer_of().fit(loader(5), epochs=1), trainer_of(jit=True)
    assert_same_history(trainer.fit(Stream(), epochs=1), expected)
    trainer.loss = lambda output, target: chunks.add(len(target.chunks[0])) or output.sum()
    trainer.evaluate(BATCHES[:1])
    assert chunks == {len(lg.locales())}


def test_a_run_resumes_within_an_epoch_of_an_iterable(tmp_path):
    expected = trainer_of(0.2).fit(Shuffled(), epochs=3)
    with pytest.raises(ZeroDivisionError):
        trainer_of(0.2, callbacks=[At({9: lambda: 1 / 0})], checkpoint=tmp_path, checkpoint_every=7).fit(
            Shuffled(), epochs=3
        )
    resumed = trainer_of(0.2, checkpoint=tmp_path).fit(Shuffled(), epochs=3)
    assert (resumed, resumed.timing.count) == (expected, 8)


@pytest.mark.parametrize("other", [BATCHES[::-1], [(x, y + 1) for x, y in BATCHES], Stream(), loader(5)])
def test_a_checkpoint_of_other_batches_is_refused(other, tmp_path):
    trainer_of(checkpoint=tmp_path).fit(BATCHES, steps=1)
    with pytest.raises(lg.CheckpointError, match=r"of the data|the data has"):
        trainer_of(checkpoint=tmp_path).fit(other, steps=2)


def test_an_endless_iterable_is_read_one_batch_ahead():
    read = []

    class Endless:
        def __iter__(self):
            while True:
                read.append(1)
                yield BATCHES[0]

    assert (len(trainer_of().fit(Endless(), steps=3).losses), len(read)) == (3, 4)


def test_an_error_of_the_iterable_keeps_the_steps_before_it():
    trainer = trainer_of()
    with pytest.raises(TypeError, match=r"holds \(str\)"):
        trainer.fit([*BATCHES[:3], "a.png"], epochs=1)
    assert trainer.step_count == 3
    assert trainer.fit(BATCHES, epochs=1) == trainer_of().fit(BATCHES, epochs=1)


def test_what_cannot_be_iterated_again_is_refused():
    class Wrapped:
        rest = iter(BATCHES)

        def __iter__(self):
            yield from self.rest

    for once in (iter(BATCHES), iter(loader(5)), zip(X, Y, strict=True)):
        with pytest.raises(TypeError, match="only once"):
            trainer_of().fit(BATCHES, epochs=1, validation=once)
    with pytest.raises(ValueError, match="the Wrapped gave no batches"):
        trainer_of().fit(Wrapped(), steps=100)
    for wrong in (X, lg.tensor(X), "data.csv", None):
        with pytest.raises(TypeError, match="an iterable of batches"):
            trainer_of().evaluate(wrong)
