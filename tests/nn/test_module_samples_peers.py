"""The samples of PyTorch's own module tests, in uneven chunks: outputs, gradients and buffers, in float64."""

import dataclasses
import random
import zlib

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.support import assert_same, chunked_at_random

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.timeout(1800),  # on a busy machine, just importing the samples takes minutes
]

MISSING = {
    *(f"Lazy{kind}{axes}d" for kind in ("Conv", "ConvTranspose") for axes in (1, 2, 3)),
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
}


@pytest.fixture(scope="module")
def database():
    from torch.testing._internal.common_modules import module_db

    return {info.module_cls.__name__: info for info in module_db}


def samples_of(info, torch, training=True):
    torch.manual_seed(0)
    random.seed(0)
    return info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=False, training=training)


def mapped(function, value):
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return type(value)(mapped(function, item) for item in value) if type(value) in (tuple, list) else function(value)


def leaves_of(value):
    leaves = []
    mapped(leaves.append, value)
    return [leaf for leaf in leaves if leaf is not None]


def twin(value, torch):
    """Our counterpart of an argument of one of PyTorch's constructors."""
    if isinstance(value, torch.Tensor):
        return value.detach().numpy()
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        attention = value.self_attn
        return nn.TransformerEncoderLayer(
            attention.embed_dim,
            attention.num_heads,
            value.linear1.out_features,
            value.dropout.p,
            twin(value.activation, torch),
            value.norm1.eps,
            attention.batch_first,
            value.norm_first,
            value.linear1.bias is not None,
        )
    if dataclasses.is_dataclass(value):
        return getattr(nn, type(value).__name__)(**dataclasses.asdict(value))
    return getattr(nn.functional, value.__name__) if callable(value) else value


def check(name, sample, training, seed, torch):
    draws, made = np.random.default_rng([zlib.crc32(name.encode()), seed]), sample.constructor_input
    theirs = getattr(torch.nn, name)(*made.args, **made.kwargs).double()
    arguments, options = mapped(lambda value: twin(value, torch), (made.args, made.kwargs))
    options.pop("device", None)
    ours = getattr(nn, name)(*arguments, **options).double()
    with torch.no_grad():
        for parameter in theirs.parameters():  # weights of one and biases of zero would hide mistakes
            parameter += torch.tensor(draws.normal(0, 0.1, parameter.shape))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    is_random = any(isinstance(module, torch.nn.Dropout) and module.p for module in theirs.modules())
    for module in (ours, theirs):
        module.train(training and not is_random)

    # PyTorch's gradient is missing or NaN for a mask, and for the targets of some losses.
    given = (sample.forward_input.args, sample.forward_input.kwargs)
    fixed = [value for key, value in given[1].items() if key.endswith("mask")]
    fixed += given[0][1:] if name in ("SoftMarginLoss", "HingeEmbeddingLoss", "PoissonNLLLoss") else []
    fixed += given[0][2:] if name in ("CosineEmbeddingLoss", "MarginRankingLoss") else []
    pairs = {}  # by identity, since self-attention is given one tensor three times
    for value in leaves_of(given):
        if isinstance(value, torch.Tensor):
            wanted = value.is_floating_point() and not any(value is other for other in fixed)
            mine = chunked_at_random(draws, value.detach().numpy(), requires_grad=wanted)
            pairs[id(value)] = (mine, value.detach().clone().requires_grad_(wanted))

    def outputs(module, side, functional):
        arguments, options = mapped(lambda value: pairs[id(value)][side] if id(value) in pairs else value, given)
        if name == "CTCLoss":  # PyTorch's gradient of it is right only once it has passed through a log-softmax
            arguments = (functional.log_softmax(arguments[0], -1), *arguments[1:])
        if name.startswith("LPPool") and module.norm_type % 1:  # such a power of a negative number is NaN
            arguments = (abs(arguments[0]),)
        return leaves_of(module(*arguments, **options))

    results, expected = outputs(ours, 0, nn.functional), outputs(theirs, 1, torch.nn.functional)
    assert [x.shape for x in results] == [tuple(x.shape) for x in expected]
    weighted = [(x, y, draws.normal(size=x.shape)) for x, y in zip(results, expected, strict=True) if y.requires_grad]
    sum((x * weight).sum() for x, _, weight in weighted).backward()
    sum((y * torch.tensor(weight)).sum() for _, y, weight in weighted).backward()
    compared = [*zip(results, expected, strict=True), *zip(ours.buffers(), theirs.buffers(), strict=True)]
    for mine, other in [*pairs.values(), *zip(ours.parameters(), theirs.parameters(), strict=True)]:
        assert (mine.grad is None) == (other.grad is None)
        compared += [] if mine.grad is None else [(mine.grad, other.grad)]
    for value, (_, other) in zip(lg.compute(*(mine for mine, _ in compared)), compared, strict=True):
        assert_same(value, other.detach().numpy(), 1e-9)


def faults_of(info, torch, pick=list):
    """What went wrong with each of the samples whose numbers `pick` gives."""
    name, faults = info.module_cls.__name__, []
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        samples = samples_of(info, torch, training)
        for number in pick(range(len(samples))):
            try:
                check(name, samples[number], training, number, torch)
            except Exception as error:
                faults.append(f"{name} {number} {samples[number].desc}, {training=}: {error!r:.300}")
    return faults


def test_the_missing_classes_are_known(database):
    assert {name for name in database if not hasattr(nn, name)} == MISSING


@pytest.mark.large
def test_nine_in_ten_samples_are_of_classes_that_exist(database, torch):
    counts = {name: len(samples_of(info, torch)) for name, info in database.items()}
    assert sum(counts[name] for name in MISSING) < 0.1 * sum(counts.values())


def test_a_few_samples_are_right(database, torch, pretend):
    pretend(2)
    draws = random.Random(0)
    names = draws.sample(sorted(set(database) - MISSING), 8)
    assert not [fault for name in names for fault in faults_of(database[name], torch, lambda n: draws.sample(n, 1))]


@pytest.mark.large
def test_every_sample_is_right(database, torch, pretend):
    pretend(2)
    faults = [fault for name, info in database.items() if name not in MISSING for fault in faults_of(info, torch)]
    assert not faults, "\n".join(faults)
