"""The two language models, run small as users run them. Each must learn a text well enough to continue it."""

import json
import re
import sys

import numpy as np
import pytest

import locograd as lg
from tests.test_classifier_example import ROOT, run

SENTENCE = "a cat sat on a mat. "


@pytest.mark.parametrize("model", ["gru", "transformer", "mamba"])
def test_bytes_are_learned_and_sampled(model, shared_cluster, tmp_path):
    (tmp_path / "text").write_text(SENTENCE * 50)
    options = f"--model {model} --width 16 --layers 1 --context 8 --batch-size 20 --steps 80 --lr 0.03 --temperature 0"
    output = run(
        *(sys.executable, ROOT / "examples" / "language_model.py", tmp_path / "text", *options.split()),
        *("--scheduler", shared_cluster.scheduler_address, "--prompt", "a cat", "--sample", 15),
    )
    assert float(re.search(r"bits per byte: ([\d.]+)", output)[1]) < 0.7  # from the last byte alone, over 1
    assert SENTENCE in output


def test_a_gpt2_in_a_folder_is_tuned(shared_cluster, tmp_path):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["one", "two", "three", "four", "five"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"vocab_size": 5, "n_positions": 6, "n_embd": 8, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
    layers |= {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
    shapes = {"wte.weight": (5, 8), "wpe.weight": (6, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "text").write_text(" ".join(words * 25)[: -len(" two three four five")])

    options = "--context 6 --batch-size 10 --steps 50 --lr 0.03 --prompt three --sample 4"
    output = run(
        *(sys.executable, ROOT / "examples" / "finetune_gpt2.py", tmp_path / "text", *options.split()),
        *("--scheduler", shared_cluster.scheduler_address, "--model", tmp_path, "--save", tmp_path / "tuned.zarr"),
    )
    assert "three four five one two" in output
    assert not np.allclose(lg.load(tmp_path / "tuned.zarr")["wte.weight"].compute(), weights["wte.weight"])
