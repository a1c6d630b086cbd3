"""The examples that import from PyTorch: real models match it, are tuned on two locales, and go back."""

import copy
import re

import numpy as np
import pytest

import locograd as lg
from tests.examples.test_gpt2_peers import TEXT

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_gradients(theirs, ours, inputs, logits_of, tolerance):
    """Each is compared by its norm, since float32 differs from itself in single elements."""
    import torch

    expected, actual = logits_of(theirs(torch.tensor(inputs))), logits_of(ours(lg.tensor(inputs, chunks={0: 2})))
    weights = np.random.default_rng(0).standard_normal(actual.shape, "float32")
    (expected * torch.tensor(weights)).sum().backward()
    (actual * weights).sum().backward()
    pairs = [(x.grad, y.grad) for x, y in zip(ours.parameters(), theirs.parameters(), strict=True) if y.requires_grad]
    values = lg.compute(actual, *(x for x, _ in pairs))
    wanted = [expected.detach().numpy(), *(y.numpy() for _, y in pairs)]
    errors = [np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(values, wanted, strict=True)]
    print(
        f"relative error of the logits: {errors[0]:.1e}; of the worst of {len(pairs)} gradients: {max(errors[1:]):.1e}"
    )
    assert max(errors) < tolerance
    ours.zero_grad()
    theirs.zero_grad()


@pytest.mark.large
@pytest.mark.parametrize("training", [False, True])
def test_resnet_18_has_pytorchs_outputs_and_gradients(training):
    from examples.finetune_resnet import pretrained

    theirs, images = pretrained(10).double().train(training), np.random.default_rng(0).standard_normal((3, 3, 96, 80))
    with lg.local_cluster(2):
        assert_same_gradients(theirs, lg.from_torch(theirs, np.zeros((2, 3, 64, 64))), images, lambda y: y, 1e-9)


@pytest.mark.large
def test_resnet_18_learns_a_folder_and_goes_back(tmp_path, capsys):
    from PIL import Image

    from examples.finetune_resnet import main

    for name, axis in {"across": 0, "down": 1}.items():
        (tmp_path / name).mkdir()
        for i in range(32):
            stripes = 127 + 120 * np.sin(np.indices((64, 64))[axis] * (0.3 + i / 40) + i)
            Image.fromarray(stripes.astype("uint8")).save(tmp_path / name / f"{i}.png")
    main([str(tmp_path), "--size", "64", "--epochs", "8", "--batch-size", "16"])
    predicted, difference = capsys.readouterr().out.splitlines()[-2:]
    assert predicted == f"predicted: {', '.join(['across'] * 8 + ['down'] * 8)}"
    assert float(difference.split()[-1]) < 1e-3


def losses_in_pytorch(model, tokens, steps):
    import torch

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.large
def test_smollm_has_pytorchs_gradients_is_tuned_with_lora_and_goes_back():
    import torch
    from transformers import AutoTokenizer

    from examples.finetune_lora import fine_tune, with_adapters

    rows, theirs = (
        np.array(AutoTokenizer.from_pretrained(SMOLLM)(TEXT).input_ids[:52]).reshape(4, 13),
        with_adapters(SMOLLM, 4),
    )
    for key, parameter in theirs.named_parameters():
        if ".up." in key:
            torch.nn.init.normal_(parameter, std=0.01)  # or half of the gradients would be zero
    with lg.local_cluster(2):
        ours = lg.from_torch(theirs, rows[:2, :5])
        assert_same_gradients(theirs, ours, rows[:3], lambda output: output["logits"], 1e-3)
        wanted = losses_in_pytorch(copy.deepcopy(theirs), torch.tensor(rows), 8)
        losses = fine_tune(theirs, ours, rows, steps=8, batch_size=4)
        actual = ours.eval()(rows[:1])["logits"].compute()
        del ours
    expected = theirs(torch.tensor(rows[:1])).logits.detach().numpy()
    print(f"losses {losses}; the logits then differ by {abs(actual - expected).max():.1e}")
    assert losses == pytest.approx(wanted, abs=1e-3) and losses[-1] < losses[0]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)


def test_a_small_image_model_is_tuned_and_goes_back():
    import torch

    from examples.finetune_resnet import Block, fine_tune, normalised

    theirs = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), Block(2, 4), torch.nn.Flatten(), torch.nn.Linear(16, 2))
    images = np.random.default_rng(0).integers(0, 256, (8, 3, 4, 4), "uint8")
    ours = fine_tune(theirs, lg.tensor(images), lg.arange(8) % 2, epochs=1, batch_size=4)
    expected = theirs.eval()(torch.tensor(normalised(images))).detach().numpy()
    assert theirs[1].bn1.num_batches_tracked == 2
    np.testing.assert_allclose(ours.eval()(normalised(images)).compute(), expected, rtol=0, atol=1e-5)


def test_a_small_language_model_in_a_folder_is_tuned(tmp_path, capsys):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from examples.finetune_lora import main

    (tokenizer := AutoTokenizer.from_pretrained(SMOLLM)).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    main([str(tmp_path / "text"), "--model", str(tmp_path), "--context", "13", "--steps", "4", "--prompt", "The tide"])
    first, last = re.search(r"loss: (.*) at first, (.*) at last\nThe tide", capsys.readouterr().out).groups()
    assert float(last) < float(first)
