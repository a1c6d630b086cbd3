"""Fine-tune a pretrained GPT-2 on a text file across locales, and let it continue a prompt.

The model comes from the Hugging Face hub, or from a folder with config.json, model.safetensors and tokenizer.json.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

import locograd as lg
from locograd import nn, optim

# The prefixes of a block's parameters here, and in GPT-2's files.
BLOCK_NAMES = {
    "attention_norm.": "ln_1.",
    "attention.in_proj_": "attn.c_attn.",
    "attention.out_proj.": "attn.c_proj.",
    "feed_forward_norm.": "ln_2.",
    "feed_forward.0.": "mlp.c_fc.",
    "feed_forward.2.": "mlp.c_proj.",
}
# What `TransformerBlock` computes; a model that is set up otherwise would load, and give nonsense.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class GPT2(nn.Module):
    def __init__(self, config: dict[str, Any], dropout: float = 0.0) -> None:
        width = config["n_embd"]
        self.wte, self.wpe = nn.Embedding(config["vocab_size"], width), nn.Embedding(config["n_positions"], width)
        self.drop, sizes = nn.Dropout(dropout), (width, config["n_head"], config.get("n_inner"))
        self.h = nn.Sequential(*(nn.TransformerBlock(*sizes, dropout=dropout) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(width)

    def features(self, tokens: Any) -> lg.Tensor:
        return self.ln_f(self.h(self.drop(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])))

    def logits(self, features: lg.Tensor) -> lg.Tensor:
        return nn.functional.linear(features, self.wte.weight)  # the head shares the embedding's weight

    def forward(self, tokens: Any) -> lg.Tensor:
        return self.logits(self.features(tokens))


def file_of(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def pretrained(name: str, dropout: float = 0.0) -> GPT2:
    config = json.loads(file_of(name, "config.json").read_text())
    if odd := {key: config[key] for key, value in SUPPORTED.items() if config.get(key, value) != value}:
        sys.exit(f"{name} is not a plain GPT-2: it has {odd}")
    model = GPT2(config, dropout)
    stored = {key.removeprefix("transformer."): w for key, w in lg.load(file_of(name, "model.safetensors")).items()}
    state = {}
    for ours in model.state_dict():
        theirs = ours
        for prefix, other in BLOCK_NAMES.items():
            theirs = theirs.replace(f".{prefix}", f".{other}")
        state[ours] = stored[theirs].T if ours.startswith("h.") else stored[theirs]  # its matrices are (in, out)
    model.load_state_dict(state)
    return model


def next_token_loss(logits: lg.Tensor, targets: lg.Tensor) -> lg.Tensor:
    return nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))


def fine_tune(model: GPT2, rows: np.ndarray, *, steps: int, lr: float, **batches: Any) -> list[float]:
    """Trains on predicting each token of `rows` from those before it, and gives the losses."""
    trainer = lg.Trainer(model, optim.AdamW(model.parameters(), lr=lr), next_token_loss)
    return trainer.fit(lg.DataLoader(rows[:, :-1], rows[:, 1:], **batches), steps=steps).losses


def continued(model: GPT2, prompt: list[int], count: int) -> list[int]:
    """The likeliest token, `count` times. Padding, which a causal model cannot see, lets one plan serve all steps."""
    tokens = np.array([prompt + [0] * count])
    with lg.no_grad():
        for position in range(len(prompt), len(prompt) + count):
            tokens[0, position] = model.logits(model.features(tokens)[0, position - 1]).argmax().item()
    return tokens[0].tolist()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--locales", type=int, default=2, help="workers to start on this machine (default: 2)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster, which must see the model's file")
    parser.add_argument("--context", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--sample", type=int, default=30, metavar="TOKENS")
    parser.add_argument("--save", type=Path, help="where to write the tuned weights, such as tuned.safetensors")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def tune_and_sample(options: argparse.Namespace, rows: np.ndarray, prompt: list[int]) -> list[int]:
    """The model ends with this call: it is too large for a closing cluster to hand back."""
    lg.random.seed(options.seed)
    model = pretrained(options.model, options.dropout)
    if max(options.context, len(prompt) + options.sample) > model.wpe.num_embeddings:
        sys.exit(f"this model sees at most {model.wpe.num_embeddings} tokens")
    print(f"tuning {model.num_parameters():,} parameters on {len(lg.locales())} locales", flush=True)
    batches = {"batch_size": options.batch_size, "shuffle": True, "seed": options.seed}
    losses = fine_tune(model, rows, steps=options.steps, lr=options.lr, **batches)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    if options.save:
        model.save(options.save)
    return continued(model.eval(), prompt, options.sample)


def main() -> None:
    from tokenizers import Tokenizer

    options = parse_arguments()
    tokenizer = Tokenizer.from_file(str(file_of(options.model, "tokenizer.json")))
    tokens, prompt = (tokenizer.encode(text).ids for text in (options.text.read_text("utf-8"), options.prompt))
    if len(tokens) <= options.context or not prompt:
        sys.exit(f"the text needs more than {options.context} tokens, and the prompt at least one")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, options.context + 1)[:: options.context]

    with Client(options.scheduler) if options.scheduler else lg.local_cluster(options.locales):
        print(tokenizer.decode(tune_and_sample(options, rows, prompt)))


if __name__ == "__main__":
    main()
