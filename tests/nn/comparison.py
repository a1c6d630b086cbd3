"""Trains a module beside its PyTorch twin, and compares all that either computes."""

import numpy as np

import locograd as lg
from locograd import optim
from tests.support import assert_same, random_chunks, values_of


def chunked_batch(array, axis=0, **options):
    """Chunked unevenly along `axis`, with an empty chunk."""
    length = array.shape[axis]
    return lg.tensor(array, chunks={axis: (length - length // 3, 0, length // 3)}, **options)


def chunked_everywhere(array, **options):
    return lg.tensor(array, chunks=random_chunks(np.random.default_rng(array.size), array.shape), **options)


def assert_trains_like(ours, theirs, *inputs, call=None, chunk=chunked_batch, steps=4, tolerance=1e-9):
    """From the `state_dict` of `theirs`, in float64: outputs and gradients, state after `steps`, and eval mode.

    `inputs` are NumPy arrays, which `chunk(array, requires_grad=...)` makes tensors of; floats get gradients.
    `call(module, *tensors)`, by default the module's own call, gives a tensor or nested tuples of them and None.
    """
    import torch

    call = call or (lambda module, *tensors: module(*tensors))
    random = np.random.default_rng(0)
    ours.astype("float64")
    with torch.no_grad():
        for parameter in theirs.double().parameters():  # weights of one and biases of zero would hide mistakes
            parameter += torch.tensor(random.normal(0, 0.1, parameter.shape))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    ours.load_state_dict(theirs.state_dict())

    def run(differentiable):
        wanted = [differentiable and array.dtype.kind == "f" for array in inputs]
        mine = [chunk(array, requires_grad=flag) for array, flag in zip(inputs, wanted, strict=True)]
        other = [torch.tensor(array, requires_grad=flag) for array, flag in zip(inputs, wanted, strict=True)]
        return mine, other, _flat(call(ours, *mine)), _flat(call(theirs, *other))

    def loss(results, library, convert):
        random = np.random.default_rng(1)
        return sum(library.sin(x * convert(random.uniform(0.5, 1, tuple(x.shape))) + 1).mean() for x in results)

    def compare(tensors, expected):
        for value, other in zip(lg.compute(*tensors), expected, strict=True):
            assert_same(value, other.detach().numpy(), tolerance)

    mine, other, results, expected = run(differentiable=True)
    loss(results, lg, np.asarray).backward()
    loss(expected, torch, torch.tensor).backward()
    leaves, their_leaves = [*mine, *ours.parameters()], [*other, *theirs.parameters()]
    assert [leaf.grad is None for leaf in leaves] == [leaf.grad is None for leaf in their_leaves]
    compare(
        [*results, *(leaf.grad for leaf in leaves if leaf.grad is not None)],
        [*expected, *(leaf.grad for leaf in their_leaves if leaf.grad is not None)],
    )
    if not any(parameter.requires_grad for parameter in theirs.parameters()):
        return

    optimizers = [kind.SGD(m.parameters(), lr=0.1, momentum=0.5) for kind, m in ((optim, ours), (torch.optim, theirs))]
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
        _, _, results, expected = run(differentiable=False)
        loss(results, lg, np.asarray).backward()
        loss(expected, torch, torch.tensor).backward()
        for optimizer in optimizers:
            optimizer.step()
    for name, value in values_of(ours).items():
        assert_same(value, theirs.state_dict()[name].numpy(), tolerance)
    ours.eval()
    theirs.eval()
    compare(*run(differentiable=False)[2:])


def _flat(results):
    if isinstance(results, tuple | list):
        return [tensor for result in results for tensor in _flat(result)]
    return [] if results is None else [results]
