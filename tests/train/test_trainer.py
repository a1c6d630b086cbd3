"""The trainer gives the plain loop's results, wherever it runs."""

import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._tensor.random_stream import STREAM
from locograd.nn.functional import cross_entropy, mse_loss
from tests.support import assert_same, image_loader, plain_step, small_cnn, values_of, write_images


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    write_images(path)
    return path


def new_trainer(**options):
    lg.random.seed(1)
    model = small_cnn(dropout=0.3).astype("float64")
    return lg.Trainer(model, optim.AdamW(model.parameters()), cross_entropy, **{"progress": False, **options})


def step_by_hand(trainer, batch):
    """A plain step, whose draws are numbered by step as those of a run are."""
    loss = plain_step(trainer.model, trainer.optimizer, *batch).item()
    STREAM.next_step()
    return loss


def shuffled_losses(store, steps):
    return np.array(new_trainer().fit(image_loader(store, shuffle=True), steps=steps).losses)


def test_shuffled_losses_with_dropout_do_not_depend_on_the_locales(store, shared_cluster, several_locales):
    expected = shuffled_losses(store, 7)
    assert len(set(expected)) == 7
    with Client(shared_cluster):
        assert_same(shuffled_losses(store, 7), expected)
    several_locales(3)
    assert_same(shuffled_losses(store, 7), expected)


@pytest.mark.large
@pytest.mark.parametrize(("count", "threads"), [(1, 2), (3, 1)])
def test_nor_on_the_size_of_a_real_cluster(count, threads, store):
    expected = shuffled_losses(store, 20)
    with lg.local_cluster(count, threads=threads):
        assert len(lg.locales()) == count
        assert_same(shuffled_losses(store, 20), expected)


def test_the_trainer_equals_the_plain_loop_whatever_happens_between_its_steps(store, anywhere):
    plain, loader = new_trainer(), image_loader(store, shuffle=True)
    expected = [step_by_hand(plain, batch) for _ in range(2) for batch in loader]

    trainer, loader = new_trainer(metrics=[lg.metrics.Accuracy()]), image_loader(store, shuffle=True)
    noisy = image_loader(store, transform=lambda x, y: (x + lg.random.normal(size=x.shape), y))
    trainer.fit(loader, steps=3, validation=noisy)
    lg.random.normal(size=3)
    history = trainer.fit(loader, epochs=2, validation=noisy)
    assert_same(np.array(history.losses), expected)
    assert [list(record) for record in history.epochs] == [["loss", "accuracy", "val_loss", "val_accuracy"]] * 2
    assert history.epochs[0]["loss"] == pytest.approx(np.average(expected[:5], weights=[25, 25, 25, 25, 3]))
    assert_same(trainer.model[7].weight, plain.model[7].weight.compute())


def test_evaluate_and_predict_see_all_rows_in_eval_mode(store, anywhere):
    trainer = new_trainer(metrics=[lg.metrics.Accuracy()])
    trainer.fit(image_loader(store), steps=2)
    logits, labels = lg.compute(trainer.predict(lg.from_zarr(store, "images") / 255), lg.from_zarr(store, "labels"))
    expected = {"loss": cross_entropy(logits, labels).item(), "accuracy": (logits.argmax(1) == labels).mean()}
    assert trainer.evaluate(image_loader(store)) == pytest.approx(expected, rel=1e-12)
    assert trainer.model.training


class Switching(nn.Module):
    """Its gradient is 1; from its fourth call on it is `factor`, and the learning rate is `lr`."""

    def __init__(self, factor, lr):
        self.weight = nn.Parameter(0.0)
        self.optimizer = optim.SGD([self.weight], lr=1)
        self.factor, self.lr, self.calls = factor, lr, 0

    def forward(self, x):
        self.calls += 1
        if self.calls < 4:
            return x * self.weight
        self.optimizer.lr = self.lr
        return x * self.weight * self.factor


@pytest.mark.parametrize("with_trainer", [False, True])
@pytest.mark.parametrize(
    ("factor", "lr", "losses"), [(1, 10, [0, -1, -2, -3, -13, -23]), (2, 1, [0, -1, -2, -6, -10, -14])]
)
def test_a_learning_rate_or_a_branch_takes_effect_at_its_step(factor, lr, losses, with_trainer, anywhere):
    model, loader = Switching(factor, lr), lg.DataLoader(np.ones(24), np.zeros(24), batch_size=4)

    def loss(output, target):
        return (output - target).mean()

    if with_trainer:
        assert lg.Trainer(model, model.optimizer, loss, progress=False).fit(loader, epochs=1).losses == losses
    else:
        assert [plain_step(model, model.optimizer, *batch, loss).item() for batch in loader] == losses


@pytest.mark.parametrize(
    ("loss", "bad", "message"), [(cross_entropy, 7, "label 7 is out of range"), (mse_loss, np.nan, "nan at step 4")]
)
def test_a_failing_step_leaves_the_run_at_the_step_before(loss, bad, message, anywhere):
    x = np.random.default_rng(0).random((24, 3))
    good = np.zeros(24, int) if loss is cross_entropy else np.zeros((24, 2))
    broken = good.copy()
    broken[15] = bad

    def trainer():
        lg.random.seed(1)
        model = nn.Linear(3, 2).astype("float64")
        return lg.Trainer(model, optim.Adam(model.parameters()), loss, progress=False)

    failing, sound = trainer(), trainer()
    with pytest.raises(lg.LocogradError, match=message):
        failing.fit(lg.DataLoader(x, broken, batch_size=4), epochs=1)
    assert failing.optimizer.step_count == len(failing.history.losses) == 3
    histories = [run.fit(lg.DataLoader(x, good, batch_size=4), epochs=1) for run in (failing, sound)]
    assert histories[0] == histories[1]
    assert_same(values_of(failing.model)["weight"], values_of(sound.model)["weight"], 0)


def test_progress_has_a_line_for_each_epoch(store, capsys):
    trainer = new_trainer(progress=True, metrics=[lg.metrics.Accuracy()])
    trainer.fit(image_loader(store), epochs=1)
    trainer.fit(image_loader(store), epochs=1)
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("epoch 1: loss ") and "accuracy" in first and "nothing left to do" in second


class Tracking(nn.Linear):
    """Keeps one buffer up in place and the other by assignment."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("calls", 0)
        self.register_buffer("level", np.zeros(2, "float32"))

    def forward(self, x):
        output = super().forward(x)
        self.calls += 1
        self.level = 0.5 * self.level + output.mean(0)
        return output


@pytest.mark.parametrize(
    ("row", "label", "message"),
    [(9, -100, "gradient is not finite at step 3"), (9, 7, "label 7"), (23, -100, "at step 6")],
)
def test_a_bad_gradient_or_label_is_undone_with_the_buffers(row, label, message, anywhere):
    x, y, model = np.ones((24, 3)), np.zeros(24, int), Tracking()

    def loss(output, labels):
        """A label of -100 puts the root at zero, where it is finite and its slope is not."""
        return cross_entropy(output, labels) + lg.sqrt((output - output.detach()).sum() + (labels >= 0).all())

    trainer = lg.Trainer(model, optim.SGD([model.weight]), loss, progress=False)
    broken_y = np.where(np.arange(24) == row, label, y)
    with pytest.raises(lg.LocogradError, match=message):
        trainer.fit(lg.DataLoader(x, broken_y, batch_size=4), epochs=1)
    assert model.calls.item() == trainer.optimizer.step_count == len(trainer.history.losses) == row // 4
    assert all(np.isfinite(value).all() for value in values_of(model).values())
    trainer.fit(lg.DataLoader(x, y, batch_size=4), epochs=1)
    assert model.calls.item() == 6 and model.bias.grad is None


def test_a_plain_step_computes_the_buffers_and_settles_a_scaled_loss():
    model, losses = Tracking(), []
    optimizer = optim.SGD(model.parameters())
    for _ in range(150):
        losses.append(cross_entropy(model(np.ones((4, 3))), np.zeros(4, int)))
        (losses[-1] / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.level.tree_height == 1 and model.calls.tree_height < 150 and model.calls.item() == 150
    assert {loss.tree_height for loss in losses} == {1}


def test_the_trainer_starts_where_the_loader_stands_and_leaves_parts_in_eval_mode(store):
    plain, trainer = new_trainer(), new_trainer()
    loaders = [image_loader(store, shuffle=True) for _ in range(2)]
    for loader, run in zip(loaders, (plain, trainer), strict=True):
        loader.load_state_dict({**loader.state_dict(), "epoch": 3, "batch": 2})
        run.model[6].eval()
    expected = [step_by_hand(plain, batch) for batch in loaders[0]]
    assert_same(np.array(trainer.fit(loaders[1], epochs=1).losses), expected)
    assert loaders[0].state_dict() == loaders[1].state_dict()
