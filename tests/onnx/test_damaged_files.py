"""A file that is damaged, lies, or needs too much is refused by name, and before memory is taken for it."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import locograd as lg
from tests.onnx.graphs import classifier, model_from, normal, saved


def refused(path, match):
    tracemalloc.start()
    try:
        with pytest.raises(lg.FormatError, match=match):
            lg.onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def initializer(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def with_external(folder, name="weight", **entries):
    model = classifier()
    tensor = initializer(model, name)
    (folder / "weights.bin").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "weights.bin", **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def written(folder, model):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_functions_that_would_unfold_to_a_billion_nodes(tmp_path):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    bodies = ["y = Relu (x)", *(f"z = own.f{i} (x) y = own.f{i} (z)" for i in range(30))]
    functions = " ".join(f"{header} f{i} (x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    model = model_from("(float[2] x) => (float[2] y) { y = own.f30 (x) }", functions=functions)
    refused(written(tmp_path, model), "written out at each call")


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = """(float[2] x, bool c, string[1] s) => (float[2] y) {
        a = Unique (x)
        b = own.Mystery (a)
        d = Relu <leak = 1.0> (b)
        y = If (c) <then_branch = t () => (float[2] e) { e = DFT (d) },
                    else_branch = f () => (float[2] g) { g = Abs (d) }>
    }"""
    refused(saved(tmp_path, model_from(text)), "DFT, Relu's attribute leak, Unique, dtype string, own.Mystery$")


def test_a_missing_file_and_a_future_opset(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        lg.onnx.load(tmp_path / "absent.onnx")
    refused(saved(tmp_path, model_from("(float[2] x) => (float[2] y) { y = Abs (x) }", 999)), "opset 999")


@pytest.mark.parametrize("dims", [[1 << 30, 36], [30, 35], [-30, -36], [1 << 62, 1 << 62, 0]])
@pytest.mark.parametrize("external", [False, True])
def test_a_tensor_that_claims_another_size_than_it_has(dims, external, tmp_path):
    model = with_external(tmp_path, length=30 * 36 * 4) if external else classifier()
    initializer(model, "weight").dims[:] = dims
    refused(written(tmp_path, model), "tensor 'weight'")


@pytest.mark.parametrize(
    "entries",
    [{"offset": 4}, {"offset": -4}, {"offset": "x"}, {"length": 1 << 40}, {"location": "gone"}, {"location": ""}],
)
def test_external_data_that_is_not_there(entries, tmp_path):
    refused(written(tmp_path, with_external(tmp_path, **entries)), "tensor 'weight'")


def test_many_tensors_cannot_claim_the_same_bytes(tmp_path):
    model = with_external(tmp_path)
    model.graph.initializer.append(initializer(model, "weight"))
    model.graph.initializer[-1].name = "twin"
    refused(written(tmp_path, model), "claim 8,640 bytes")


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("location", ["../weights.bin", "{outside}/weights.bin", "link.bin", "door/weights.bin"])
def test_external_data_outside_the_models_folder(location, name, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "door").symlink_to(tmp_path)
    model = with_external(tmp_path, name, location=location.format(outside=tmp_path))
    refused(written(folder, model), "outside the model's folder")


def test_links_that_stay_in_the_folder_are_followed(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to("weights.bin")
    (tmp_path / "alias").symlink_to(folder)
    written(folder, with_external(folder, location="link.bin"))
    np.testing.assert_array_equal(lg.onnx.load(tmp_path / "alias" / "model.onnx").weight.compute(), normal(30, 36) / 6)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add (x, nowhere)",
        "a = Abs (y)  y = Abs (a)",
        "y = Abs (x)  y = Neg (x)",
        "a = Abs (x)",
        "y = MatMul (x, w)",
        "y = Add (x, ints)",
        "y = Concat (x, x)",
        "y = own.Again (x)",
    ],
)
def test_an_inconsistent_graph(nodes, tmp_path):
    again = '<domain: "own", opset_import: ["own": 1]> Again (x) => (y) { y = own.Again (x) }' * ("Again" in nodes)
    model = model_from(f"(float[n, 2] x) => (float[] y) {{ {nodes} }}", 18, again, w=normal(50, 50), ints=[1, 2])
    refused(saved(tmp_path, model), "inconsistent")


def test_no_truncation_loads(tmp_path):
    whole, path = classifier().SerializeToString(), tmp_path / "model.onnx"
    last = len(whole) - classifier().opset_import[1].ByteSize() - 2  # without its unused import it is whole
    for length in {0, *np.random.default_rng(0).integers(1, last, 100), *range(last - 20, last)}:
        path.write_bytes(whole[:length])
        with pytest.raises(lg.FormatError):
            lg.onnx.load(path)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in (1, 2))])
def test_changed_bytes_give_one_of_our_errors_or_the_reference_evaluators_values(seed, tmp_path):
    random, path, model = np.random.default_rng(seed), tmp_path / "model.onnx", with_external(tmp_path)
    whole, x, compared = np.frombuffer(model.SerializeToString(), "uint8"), normal(2, 2, 6, 6), 0
    for _ in range(100):
        damaged, places = whole.copy(), random.integers(0, len(whole), random.integers(1, 3))
        damaged[places] ^= (1 << random.integers(0, 8, len(places))).astype("uint8")
        path.write_bytes(damaged.tobytes())
        try:
            actual = lg.onnx.load(path)(x).compute()
        except lg.LocogradError:
            continue
        with np.errstate(all="ignore"):
            [expected] = ReferenceEvaluator(onnx.load(path)).run(None, {"images": x})
        if np.isfinite(expected).all():  # where it overflows depends on the order of the operations
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
            compared += 1
    assert 10 < compared < 70


def test_other_files_are_refused(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(100))
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    onnx.save_tensor(initializer(classifier(), "bias"), tmp_path / "tensor.pb")
    for path in tmp_path.iterdir():
        refused(path, "no ONNX")
