"""Bring a language model in from `transformers`, tune it on a text file with LoRA across locales, and take it back.

LoRA freezes the weights, and trains a product of two thin matrices beside some of them.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import locograd as lg

ADAPTED = ("q_proj", "v_proj")


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def with_adapters(name: str, rank: int) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).requires_grad_(False)
    for module in list(model.modules()):
        for attribute in ADAPTED:
            if hasattr(module, attribute):
                setattr(module, attribute, LowRank(getattr(module, attribute), rank))
    return model.eval()


def next_token_loss(output: dict[str, lg.Tensor], targets: lg.Tensor) -> lg.Tensor:
    logits = output["logits"]
    return lg.nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))


def fine_tune(original: nn.Module, model: lg.nn.Module, rows: np.ndarray, *, steps: int, batch_size: int) -> Any:
    """Trains the adapters of the imported `model`, and loads them into `original`. Returns the losses."""
    adapters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    trainer = lg.Trainer(model, lg.optim.AdamW(adapters.values(), lr=1e-3), next_token_loss, jit=True)
    loader = lg.DataLoader(rows[:, :-1], rows[:, 1:], batch_size=batch_size, shuffle=True, seed=0)
    losses = trainer.fit(loader, steps=steps).losses
    original.load_state_dict({name: torch.from_dlpack(x.detach()) for name, x in adapters.items()}, strict=False)
    return losses


def main(arguments: list[str] | None = None) -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--context", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--locales", type=int, default=2)
    parser.add_argument("--prompt", default="The")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8")).input_ids
    if len(tokens) <= options.context:
        parser.error(f"the text needs more than {options.context} tokens")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, options.context + 1)[:: options.context]
    original = with_adapters(options.model, options.rank)
    with lg.local_cluster(options.locales):
        model = lg.from_torch(original, rows[:2, :-1])
        losses = fine_tune(original, model, rows, steps=options.steps, batch_size=options.batch_size)
        del model  # or the cluster would bring it home
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    continued = original.generate(**tokenizer(options.prompt, return_tensors="pt"), max_new_tokens=30, use_cache=True)
    print(tokenizer.decode(continued[0]))


if __name__ == "__main__":
    main()
