"""What is trained, restored and refused. The notes are spelled as PyTorch's; test_training_peers has real exports."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.onnx.graphs import classifier, model_from, normal, saved
from tests.support import assert_same, plain_step, values_of

LABELS = np.arange(6) % 2
BATCH_NORM = "_native_batch_norm_legit_functional", "%x, %p_scale, %p_shift, %b_mean, %b_variance, True, 0.25, 1e-05"
SIGNATURE = """
p_scale: PARAMETER target='scale'
p_shift: PARAMETER target='shift'
p_head: PARAMETER target='head'
b_mean: BUFFER target='mean' persistent=True
b_variance: BUFFER target='variance' persistent=True
"""
MUTATIONS = "getitem_3: BUFFER_MUTATION target='mean'\ngetitem_4: BUFFER_MUTATION target='variance'\n"


def from_pytorch(model, signature, calls, **folded):
    model.producer_name = "pytorch"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=f"# inputs{signature}")
    for node in model.graph.node:
        op, arguments = calls[node.output[0]]
        call = f"call_function[target=torch.ops.aten.{op}.default](args = ({arguments}), kwargs = {{}})"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"%{node.output[0]} : [num_users=1] = {call}")
    for name, sources in folded.items():
        notes = model.graph.value_info.add(name=name).metadata_props
        notes.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(sources))
    return model


def normalising(**weights):
    text = """(float[n, 3] x) => (float[n, 2] y) {
        a = BatchNormalization (x, scale, shift, mean, variance)
        y = Gemm <transB = 1> (a, head)
    }"""
    calls = {"a": BATCH_NORM, "y": ("linear", "%a, %p_head")}
    return from_pytorch(model_from(text, **weights), SIGNATURE + MUTATIONS, calls)


def folded(signature=SIGNATURE, call=("_native_batch_norm_legit_no_training", "%x, %p_scale, %p_shift")):
    text = "(float[n, 3] x) => (float[n, 2] y) { a = Gemm (x, body) y = Gemm <transB = 1> (a, head) }"
    model = model_from(text, body=normal(3, 3), head=normal(2, 3))
    return from_pytorch(model, signature, {"a": call, "y": ("linear", "%a, %p_head")})


def trained(module, x):
    optimizer = optim.SGD(module.parameters(), lr=0.1)
    return np.array([plain_step(module, optimizer, x, LABELS).item() for _ in range(2)])


def test_batch_norm_that_was_exported_in_train_mode_trains_as_the_layer_does(tmp_path, anywhere):
    original = nn.Sequential(nn.BatchNorm1d(3, momentum=0.25), nn.Linear(3, 2, bias=False))
    names = {"scale": "0.weight", "shift": "0.bias", "mean": "0.running_mean", "variance": "0.running_var"}
    names["head"], before, x = "1.weight", values_of(original), lg.tensor(normal(6, 3) + 2, chunks={0: 4})
    loaded = lg.onnx.load(saved(tmp_path, normalising(**{name: before[own] for name, own in names.items()})))
    assert_same(trained(loaded, x), trained(original, x), 1e-5)
    ours, theirs = values_of(loaded), values_of(original)
    for name, own in names.items():
        assert_same(ours[name], theirs[own], 1e-5)
    loaded.bfloat16()
    assert (loaded(x).dtype, loaded.variance.dtype) == (lg.bfloat16, np.float32)


def test_folded_batch_norm_predicts_and_has_its_head_trained_but_not_itself(tmp_path, anywhere):
    path, x = saved(tmp_path, folded()), lg.tensor(normal(6, 3), chunks={0: 4})
    module, matrix = lg.onnx.load(path), normal(3, 3) @ normal(2, 3).T
    assert_same(module(x), normal(6, 3) @ matrix, 1e-5)
    assert_same(lg.grad(lambda x: module(x).sum())(x), np.tile(matrix.sum(1), (6, 1)), 1e-5)
    with pytest.raises(RuntimeError, match=r"model\.onnx would not train.*BatchNorm into body.*optimize=False"):
        lg.Trainer(module, optim.SGD(module.parameters(), lr=0.1), nn.CrossEntropyLoss()).fit(
            lg.DataLoader(x, LABELS, batch_size=6), epochs=1
        )
    assert_same(module.head, normal(2, 3), 0)
    module.body.requires_grad_(False)
    head_only, whole = trained(module, x), trained(lg.onnx.load(path, strict=False), x)
    assert_same(trained(lg.onnx.load(path, trainable="head"), x), head_only)
    assert whole[1] < head_only[1] < head_only[0]


def test_lost_batch_statistics_refuse_every_weight_in_train_mode_only(tmp_path):
    module = lg.onnx.load(saved(tmp_path, folded(SIGNATURE + MUTATIONS, BATCH_NORM)), trainable="head")
    with pytest.raises(RuntimeError, match=r"frozen the statistics.*optimize=False"):
        module(normal(6, 3)).sum().backward()
    assert module.head.grad is None
    module.eval()(normal(6, 3)).sum().backward()
    assert_same(module.head.grad, np.tile((normal(6, 3) @ normal(3, 3)).sum(0), (2, 1)), 1e-5)


def test_folded_tables_are_not_trained_and_a_transposed_copy_stays_tied(tmp_path, anywhere):
    text = "(int64[6] ids) => (float[6, 5] y) { a = Gather (words, ids) b = Mul (a, cos) y = MatMul (b, val_0) }"
    model = model_from(text, words=normal(5, 3), cos=normal(6, 3), val_0=normal(5, 3).T.copy())
    calls = {"a": ("embedding", "%p_words, %ids, 1"), "b": ("mul", "%a, %cos"), "y": ("linear", "%b, %p_words")}
    signature = "\np_words: PARAMETER target='words'\nb_angles: BUFFER target='angles' persistent=False\n"
    module = lg.onnx.load(saved(tmp_path, from_pytorch(model, signature, calls, cos=["angles"], val_0=["words"])))
    assert list(dict(module.named_parameters())) == ["words"]
    ids, words = lg.tensor(np.arange(6) % 5, chunks=4), nn.Parameter(normal(5, 3))
    lg.square(module(ids)).sum().backward()
    lg.square(nn.functional.embedding(ids, words, padding_idx=1) * normal(6, 3) @ words.T).sum().backward()
    assert_same(module.words.grad, words.grad.compute(), 1e-5)

    # A state of the file's own weights, in which the copies have drifted apart.
    state = {"words": normal(5, 3), "cos": normal(6, 3) + 1, "val_0": normal(3, 5) + 2}
    lg.save(state, tmp_path / "state")
    plain = lg.onnx.load(tmp_path / "model.onnx", restore=False)
    plain.load(tmp_path / "state")
    assert_same(plain(ids), state["words"][np.arange(6) % 5] * state["cos"] @ state["val_0"], 1e-5)


def test_a_glob_passes_over_running_statistics(tmp_path):
    module = lg.onnx.load(saved(tmp_path, classifier()), trainable="[smv]*")
    assert list(dict(module.named_parameters())) == ["scale", "shift"]


def test_a_frozen_parameter_is_still_frozen_after_an_export(tmp_path):
    model = nn.Linear(3, 2)
    model.weight.requires_grad_(False)
    lg.onnx.export(model, normal(1, 3), tmp_path / "model.onnx")
    loaded = lg.onnx.load(tmp_path / "model.onnx")
    assert {name: p.requires_grad for name, p in loaded.named_parameters()} == {"weight": False, "bias": True}
