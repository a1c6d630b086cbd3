"""The two language models, run small as users run them. Each must learn a text well enough to continue it."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import locograd as lg

EXAMPLES = Path(__file__).parents[2] / "examples"
SENTENCE = "abba"  # each letter is followed by both


@pytest.fixture
def run(shared_cluster, monkeypatch, capsys):
    def output_of(example, *arguments):
        path, address = EXAMPLES / example, shared_cluster.scheduler_address
        monkeypatch.setattr(sys, "argv", list(map(str, [path, *arguments, "--scheduler", address])))
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return output_of


@pytest.mark.parametrize("model", ["gru", "transformer", "mamba"])
@pytest.mark.slow
def test_bytes_are_learned_and_sampled(model, run, tmp_path):
    (tmp_path / "text").write_text(SENTENCE * 200)
    options = f"--model {model} --width 8 --layers 1 --context 5 --batch-size 6 --steps 60 --lr 0.05 --temperature 0"
    output = run("language_model.py", tmp_path / "text", *options.split(), "--prompt", "ab", "--sample", 6)
    assert float(re.search(r"bits per byte: ([\d.]+)", output)[1]) < 0.6
    assert SENTENCE * 2 in output


def test_a_gpt2_in_a_folder_is_tuned(run, tmp_path):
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

    options = "--context 6 --batch-size 10 --steps 30 --lr 0.03 --prompt three --sample 4"
    files = ("--model", tmp_path, "--save", tmp_path / "tuned.zarr")
    output = run("finetune_gpt2.py", tmp_path / "text", *options.split(), *files)
    assert "three four five one two" in output
    assert not np.allclose(lg.load(tmp_path / "tuned.zarr")["wte.weight"].compute(), weights["wte.weight"])
