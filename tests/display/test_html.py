"""What a notebook shows: it is right, bounded and escaped, and it never computes."""

import copy
from xml.etree import ElementTree

import numpy as np
import pytest
from distributed import Client, LocalCluster

import locograd as lg
from locograd import nn
from locograd._tensor import evaluation
from locograd._tensor.locales_html import colour_of

HOSTILE = '<img src="x" onerror="alert(1)">&'


def tree(thing):
    return ElementTree.fromstring(thing._repr_html_())


def words(thing):
    return " ".join(tree(thing).itertext())


def fills(tensor):
    return [box.get("fill") for box in tree(tensor).iter("rect")]


@pytest.fixture
def never_computes(monkeypatch):
    monkeypatch.setattr(evaluation, "start", lambda *_, **__: pytest.fail("it computed"))


@pytest.mark.parametrize(
    ("shape", "chunks", "boxes", "said"),
    [
        ((), None, 0, "8 B"),
        ((0, 3), None, 0, "0 B"),
        ((5,), ((3, 0, 2),), 2, "3 of up to (3,)"),
        ((4, 6), (2, 2), 6, "6 (2 x 3)"),
        ((6, 1, 5, 4), (2, 1, 5, 2), 6, "axis 3: 4"),
        ((100_000, 100_000), 1000, 24 * 24, "10,000 (100 x 100)"),
        ((10_000,), 1, 24, "several chunks"),
    ],
)
def test_a_tensor_shows_its_chunks(shape, chunks, boxes, said, never_computes):
    tensor = lg.ones(shape, chunks=chunks) * 2
    assert len(fills(tensor)) == boxes and len(tensor._repr_html_()) < 60_000
    assert all(part in words(tensor) for part in (str(shape), "float64", "lazy (multiply)", said))


def test_chunks_have_the_colours_of_the_locales_that_hold_them(client):
    first, second = lg.locales()
    lazy = lg.ones((4, 4), chunks=(1, 4))
    held = lazy.persist()
    assert fills(lazy) == fills(held) == [colour_of(0)] * 2 + [colour_of(1)] * 2
    assert fills(lazy.to([second, first]).persist()) == fills(held)[::-1]
    assert set(fills(lazy.to(second))) == {colour_of(1)}
    assert "each that needs it" in words(lg.ones(3)) and "held by the locales" in words(held)
    client.close()
    assert "cluster was closed" in words(held)


def test_the_locales_show_their_devices_and_memory(client, monkeypatch):
    monkeypatch.setattr("locograd._tensor.locales_html.find_spec", lambda name: True)
    locales = lg.locales()
    assert all(part in words(locales) for part in ("2 locales", "cpu", "iB", locales[1].address))
    assert tree(locales).find(".//a").get("href") == client.dashboard_link
    assert copy.deepcopy(locales) == locales
    client.close()
    assert "closed" in words(locales)


def test_a_view_does_not_wait_for_workers():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        assert "none yet" in words(lg.ones(4, chunks=2)) and "float64" in words(lg.visualize(lg.ones(4, chunks=2)))


def test_a_module_a_plan_and_a_graph_show_without_computing(never_computes):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    model[0].bias.requires_grad = False
    loss = lg.sort(model(lg.ones((8, 3), chunks=(2, 3))), axis=0).sum()
    loss.backward()
    assert all(part in words(model) for part in ("weight (4, 3)", "bias (4,), frozen", "21 parameters, 17 trainable"))
    assert "gathers a chunked axis" in words(lg.explain(loss))
    assert all(part in words(lg.visualize(model[0].weight.grad)) for part in ("contract", "backward", "float32 (4, 3)"))
    assert "and 901 more layers" in words(nn.Sequential(*(nn.ReLU() for _ in range(1000))))


def test_a_graph_has_a_box_for_each_op_until_it_is_large(never_computes):
    x = lg.ones(4, requires_grad=True)
    y = lg.scan(lambda carry, _: (carry * x, None), lg.exp(x), length=500)[0]
    titles = [box[-2].text for box in ElementTree.fromstring(lg.visualize(y).svg) if box.tag.endswith("}g")]
    assert titles == ["leaf", "exp", "scan", "result"]
    for _ in range(3000):
        y = lg.sin(y) + x
    assert "6,004 ops in 12 groups" in words(lg.visualize(y)) and len(lg.visualize(y).svg) < 20_000
    with pytest.raises(lg.LocogradError, match="needs a tensor"):
        lg.visualize()


def test_names_are_escaped():
    op = type(HOSTILE, (lg.Op,), {"signature": "i->i", "forward": lambda self, xp, x: x})()
    result = op(lg.ones(3))
    with lg.profile() as profile:
        assert "nothing was computed" in words(profile)
        result.compute()
    model = nn.ModuleDict({HOSTILE: nn.ParameterList([nn.Parameter(np.ones(2))])})
    for thing in (result, profile, model, lg.explain(result), lg.visualize(result)):
        assert HOSTILE in words(thing) and "<img" not in thing._repr_html_()


def test_without_a_cluster_the_locales_say_so():
    assert "No cluster" in words(lg.locales())
