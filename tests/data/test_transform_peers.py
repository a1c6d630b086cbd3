"""A transform that would skip tensors because of their type raises, and one that returns them on purpose does not."""

import numpy as np
import pytest

import locograd as lg

pytestmark = pytest.mark.peers


@pytest.fixture
def v2(torch):
    """Transforms that pick their inputs as torchvision's v2 transforms do."""

    class v2:
        class Transform(torch.nn.Module):
            _transformed_types = (torch.Tensor,)

            def transform(self, value):
                raise NotImplementedError

            def forward(self, *inputs):
                outputs = [self.transform(x) if isinstance(x, self._transformed_types) else x for x in inputs]
                return outputs if len(outputs) > 1 else outputs[0]

        class Double(Transform):
            def transform(self, value):
                return value * 2

        class Identity(Transform):
            def transform(self, value):
                return value

        class Lambda(Transform):
            _transformed_types = (object,)

            def __init__(self, lambd, *types):
                super().__init__()
                self.lambd, self.types = lambd, types or (object,)

            def transform(self, value):
                return self.lambd(value) if isinstance(value, self.types) else value

        class Compose(Transform):
            def __init__(self, *parts):
                super().__init__()
                self.parts = parts

            def forward(self, x):
                for part in self.parts:
                    x = part(x)
                return x

    return v2


def values_with(transform):
    return [batch[0].item() for batch in lg.DataLoader(np.arange(1, 5), batch_size=1, transform=transform)]


def test_a_transform_that_skips_tensors_is_refused_wherever_it_is_called(v2, torch):
    double, steps = v2.Double(), iter(range(4))
    for transform, name in [
        (double, "Double"),
        (lambda x: double(x, x), "Double"),
        (lambda x: double(x + 1) * 3, "Double"),
        (lambda x: double(x) if next(steps) == 3 else x, "Double"),
        (v2.Compose(lambda x: x + 1, double), "Double"),
        (v2.Lambda(lambda x: x * 2, torch.Tensor), "Lambda"),
    ]:
        with pytest.raises(TypeError, match=f"calls {name}, which acts on PyTorch's tensors but not"):
            values_with(transform)
    x = lg.ones(1)
    assert double(x) is x  # outside a loader, PyTorch is left alone


def test_a_transform_may_return_its_input_on_purpose(v2, torch):
    class OfArrays(v2.Double):
        _transformed_types = (np.ndarray,)

    for same in (lambda x: x, torch.nn.Identity(), v2.Identity(), v2.Compose(), v2.Lambda(lambda x: x), OfArrays()):
        assert values_with(same) == [1, 2, 3, 4]
    assert values_with(v2.Compose(v2.Lambda(lambda x: x if x.item() % 2 else -x))) == [1, -2, 3, -4]


def test_a_transform_may_take_tensors_or_convert_them(v2, torch):
    class OfTensors(v2.Double):
        _transformed_types = (lg.Tensor,)

    def converted(x):
        doubled, label = v2.Double()(torch.tensor(x.compute()), x)
        return lg.tensor(doubled.numpy()), label

    assert values_with(OfTensors()) == values_with(converted) == [2, 4, 6, 8]
