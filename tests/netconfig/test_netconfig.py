"""Networks in JSON: building, loading, training, and refusing bad descriptions."""

import copy
import json

import numpy as np
import pytest

import locograd as lg
from locograd import netconfig, optim
from tests.support import assert_same, values_of


def small_network():
    config = netconfig.NetConfig()
    config.add_input("data", [2, 1, 6, 6])
    config.add_input("label", [2, 1])
    config.add("Convolution2D", "conv", options={"channels_out": 4, "kernel": [3, 3], "pad": 1, "fwd_algo": "gemm"})
    config.add("BatchNorm", "norm", options={"features": 4})
    config.add("Activation", outputs="norm", options={"activation": "relu"})
    config.add("Pooling2D", options={"kernel": 2, "stride": 2})
    scores = config.add("InnerProduct", "head", options={"outputs": 3})
    config.add("SoftmaxWithLoss", inputs=[scores, "label"], outputs="loss")
    config.set_outputs(["loss", scores])
    return config


def test_a_saved_network_trains_at_another_batch_size_and_its_weights_round_trip(anywhere, tmp_path):
    small_network().save(tmp_path / "net.json")
    network = netconfig.load(tmp_path / "net.json")
    assert [name for name, _ in network.named_parameters()] == [
        "conv.0",
        "conv.1",
        "norm.2",
        "norm.3",
        "head.0",
        "head.1",
    ]
    random = np.random.default_rng(0)
    batch = lg.tensor(random.normal(size=(9, 1, 6, 6)), chunks={0: 4}), random.integers(0, 3, (9, 1)).astype("float32")
    optimizer, losses = optim.Adam(network.parameters(), 0.05), []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(network.loss(*batch))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1].item() < losses[0].item() / 4 and values_of(network)["norm.0"].any()

    network.save(tmp_path / "weights.dlp")
    other = netconfig.load(small_network())
    other.load(tmp_path / "weights.dlp")
    (loss, scores), tensors = network.eval()(*batch), other.eval().tensors(*batch)
    np.testing.assert_equal(values_of(other), values_of(network))
    assert_same(tensors["head"], scores.compute(), 1e-6)  # float32, and the two sets of weights lie differently
    assert loss.shape == () and tensors["conv"].min() < 0 == tensors["norm"].min()


def test_shared_and_frozen_weights_and_weighted_losses():
    config = netconfig.NetConfig()
    config.add_input("x", [1, 2])
    options = {"outputs": 2, "bias": False}
    first = config.add("InnerProduct", options=options, params=["w"])
    second = config.add("InnerProduct", options=options, params=["w"])
    config.add("InnerProduct", "last", outputs="loss_last", options=options, frozen=True)
    config.set_outputs([first, {"name": second, "loss_weight": 0.5}, "loss_last"])
    network, x = netconfig.load(json.loads(config.to_json())), np.array([[1.0, 2.0]], "float32")
    assert {name: p.requires_grad for name, p in network.named_parameters()} == {"w": True, "last.0": False}
    w, last = values_of(network).values()
    assert_same(network.loss(x), (x @ w.T @ w.T).sum() / 2 + (x @ w.T @ w.T @ last.T).sum(), 1e-6)


def changed(change):
    document = json.loads(small_network().to_json())
    change(document)
    return document


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: d["operators"][0]["options"].update(strid=2),
            r"'conv' has the unknown key 'strid' \(is it 'stride'",
        ),
        (lambda d: d["operators"][0].update(frozn=True), r"'conv' has the unknown key 'frozn' \(is it 'frozen'"),
        (lambda d: d["operators"][0].update(stride=2), "'conv' has the unknown key 'stride'"),
        (lambda d: d["inputs"][0].update(dtyp="double"), "input 0 has the unknown key 'dtyp'"),
        (lambda d: d.update(outputs=[{"name": "head", "los_weight": 2}]), r"\(is it 'loss_weight'"),
    ],
)
def test_a_misspelt_key_is_refused_unless_it_is_to_be_ignored(change, message, tmp_path):
    (path := tmp_path / "net.json").write_text(json.dumps(changed(change)))
    with pytest.raises(lg.FormatError, match=rf"net\.json.*{message}.*ignore="):
        netconfig.load(path)
    network = netconfig.load(path, ignore=["stri*", "frozn", "dtyp", "los_weight"])
    assert network.tensors(np.ones((2, 1, 6, 6)), np.zeros((2, 1)))["conv"].shape[0] == 2


def test_an_option_that_another_overrides_is_not_unknown():
    config = netconfig.NetConfig()
    config.add_input("x", [1, 1, 2, 2])
    config.add("Interpolation", options={"method": "nearest", "scale_y": 2, "scale_x": 2, "out_h": -1, "out_w": -1})
    config.add("Reduction", options={"dims": [2, 3], "start_axis": 1})
    assert_same(netconfig.load(config)(np.ones((1, 1, 2, 2))), np.full((1, 1, 1, 1), 16.0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 5000 + "]" * 5000, "limit of 100 levels"),
        ('{"inputs": ' + "[" * 200 + "]" * 200 + "}", "limit of 100 levels"),
        ('{"options": {"stride": 1, "stride": 2}}', "'stride' is given twice"),
        (" " * (17 << 20), "limit for a network is 16 MiB"),
    ],
    ids=["deep", "parsable", "twice", "large"],
)
def test_a_file_beyond_the_limits_is_refused(text, message, tmp_path):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(lg.FormatError, match=rf"net\.json.*{message}"):
        netconfig.load(tmp_path / "net.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("inputs"), "lacks 'inputs'"),
        (lambda d: d["operators"][0].update(type="Conv"), "'conv': 'type' is 'Conv'"),
        (lambda d: d["operators"][0]["options"].pop("kernel"), "'conv' lacks 'kernel'"),
        (lambda d: d["operators"][0]["options"].update(kernel=9), "'conv'.*does not fit"),
        (lambda d: d["operators"][0].update(inputs=["head"]), "reads 'head', which nothing before"),
        (lambda d: d["operators"][0].update(params=["forward"]), "cannot be called 'forward'"),
        (lambda d: d["operators"][1].update(name="conv"), "two operators"),
        (lambda d: d["operators"][4].update(params=["conv.0"]), "conv.0 has shape"),
        (lambda d: d["operators"][5].update(inputs=["head"]), "1 inputs"),
        (lambda d: d.update(outputs=["scores"]), "output 'scores'"),
    ],
)
def test_a_bad_description_is_refused_by_name(change, message):
    with pytest.raises(lg.FormatError, match=message):
        netconfig.load(changed(change))


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "net.json").write_text(small_network().to_json()[:200])
    with pytest.raises(lg.FormatError, match=r"not JSON.*line"):
        netconfig.load(tmp_path / "net.json")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_any_damage_gives_a_network_or_a_format_error():
    random, sound, refused = np.random.default_rng(0), json.loads(small_network().to_json()), 0
    junk = [None, -1, 0, 2**30, 10**40, 0.5, "", "data", [], [[]], {}, True, *netconfig._operators.OPERATORS]
    for _ in range(400):
        document = copy.deepcopy(sound)
        everywhere = list(places(document))
        holder, key = everywhere[random.integers(len(everywhere))]
        holder[key] = junk[random.integers(len(junk) if key == "type" else 12)]
        try:
            netconfig.load(document)
        except lg.FormatError:
            refused += 1
    assert 200 < refused < 400


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    small_network().save("~/networks/net.json")
    assert [file.name for file in (tmp_path / "networks").iterdir()] == ["net.json"]
    assert netconfig.load("~/networks/net.json").input_names == ("data", "label")
