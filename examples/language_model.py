"""Train a language model on the bytes of a text file, with Muon, and sample from it.

The model is a GRU, a transformer or Mamba-3. The text is read by the batch, so it may be larger than memory.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

import locograd as lg
from locograd import nn, optim


class LanguageModel(nn.Module):
    """Gives the logits of the byte after each byte. A subclass has the layers between the two ends."""

    def __init__(self, width: int) -> None:
        self.embed, self.norm, self.head = nn.ByteEmbedding(width), nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, text: lg.Tensor) -> lg.Tensor:
        return self.head(self.norm(self.mix(self.embed(text))))

    def step(self, byte: int, state: Any) -> tuple[np.ndarray, Any]:
        """The logits of the next byte, and what to remember of those so far."""
        mixed, state = self.mix_one(self.embed(np.array([byte], "uint8")), state)
        logits, *state = lg.persist(self.head(self.norm(mixed)), *state)
        return logits.compute()[0], state


class Recurrent(LanguageModel):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__(width)
        self.gru = nn.GRU(width, width, layers, batch_first=True)

    def mix(self, x: lg.Tensor) -> lg.Tensor:
        return self.gru(x)[0]

    def mix_one(self, x: lg.Tensor, state: Any) -> tuple[lg.Tensor, Any]:
        output, last = self.gru(x, state[0] if state else None)
        return output, [last]


class Transformer(LanguageModel):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__(width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(nn.TransformerBlock(width, n_heads=4) for _ in range(layers)))

    def mix(self, x: lg.Tensor) -> lg.Tensor:
        return self.blocks(x + self.positions.weight)

    def step(self, byte: int, state: Any) -> tuple[np.ndarray, Any]:
        """There are no positions beyond the context, so a full cache starts again from its later half."""
        context, (seen, caches) = self.positions.num_embeddings, state or ([], None)
        new = [byte]
        if len(seen) in (0, context):
            seen, new = [], [*seen[context // 2 + 1 :], byte]
            caches = [block.init_cache(1, context) for block in self.blocks]
        logits, caches = self.decode(np.array([new], "uint8"), caches)
        return logits.compute(), (seen + new, caches)

    @lg.jit
    def decode(self, text: lg.Tensor, caches: list[Any]) -> tuple[lg.Tensor, list[Any]]:
        """The logits after `text`, which follows what the caches hold; and the caches with it."""
        x, new = self.embed(text) + self.positions(caches[0].length + lg.arange(text.shape[1])), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.step(x, cache)
            new.append(cache)
        return self.head(self.norm(x[0, -1])), new


class Mamba(LanguageModel):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__(width)
        self.norms = nn.ModuleList([nn.RMSNorm(width) for _ in range(layers)])
        self.mixers = nn.ModuleList([nn.Mamba3(width, d_state=32, head_dim=width // 2) for _ in range(layers)])

    def mix(self, x: lg.Tensor) -> lg.Tensor:
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x))
        return x

    def mix_one(self, x: lg.Tensor, state: Any) -> tuple[lg.Tensor, Any]:
        parts, new = len(state or []) // len(self.mixers), []
        for i, (norm, mixer) in enumerate(zip(self.norms, self.mixers, strict=True)):
            mixed, own = mixer.step(norm(x), state[i * parts : (i + 1) * parts] if state else None)
            x, new = x + mixed, [*new, *own]
        return x, new


MODELS = {"gru": Recurrent, "transformer": Transformer, "mamba": Mamba}


def next_byte_loss(logits: lg.Tensor, targets: lg.Tensor) -> lg.Tensor:
    return nn.functional.cross_entropy(logits.reshape(-1, 256), targets.reshape(-1))


def pairs(text: lg.Tensor, context: int, stride: int, **options: Any) -> lg.DataLoader:
    """Windows of the text, with the same windows one byte later as targets. Only a batch's are ever made."""
    windows = lg.sliding_window_view(text, context + 1)[::stride]
    return lg.DataLoader(windows[:, :-1], windows[:, 1:], **options)


def sample(model: LanguageModel, prompt: bytes, count: int, temperature: float, seed: int) -> bytes:
    random, text, state = np.random.default_rng(seed), list(prompt), None
    with lg.no_grad():
        for position in range(len(prompt) + count - 1):
            logits, state = model.step(text[position], state)
            if position + 1 == len(text):
                text.append(int(np.argmax(logits + temperature * random.gumbel(size=256))))
    return bytes(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any file; its last twentieth is held out")
    parser.add_argument("--model", choices=MODELS, default="transformer")
    parser.add_argument("--locales", type=int, default=2, help="workers to start on this machine (default: 2)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster instead")
    parser.add_argument("--store", type=Path, help="where to write; all workers must see it (default: temporary)")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=128, help="bytes in a window")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--sample", type=int, default=300, metavar="BYTES")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest byte")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    context, least = options.context, 20 * (options.context + 1)
    if not options.text.is_file() or options.text.stat().st_size < least:
        sys.exit(f"{options.text} is not a file of at least {least} bytes")
    if not options.prompt:
        sys.exit("the prompt needs at least one byte")

    with (
        tempfile.TemporaryDirectory() as scratch,
        Client(options.scheduler) if options.scheduler else lg.local_cluster(options.locales),
    ):
        # A batch draws on many chunks at once, so that it mixes distant parts of the text.
        raw, store = np.memmap(options.text, "uint8", "r"), options.store or Path(scratch) / "text.zarr"
        lg.tensor(raw, chunks=int(np.clip(len(raw) // 32, 1 << 12, 1 << 22))).to_zarr(store, "text", overwrite=True)
        text, held_out = lg.from_zarr(store, "text"), len(raw) // 20

        lg.random.seed(options.seed)
        model = MODELS[options.model](options.width, options.layers, context)
        optimizer = optim.muon_adamw(model, lr=options.lr, adamw_lr=options.lr)
        trainer = lg.Trainer(model, optimizer, next_byte_loss, clip_grad_norm=1.0)
        print(f"training {model.num_parameters():,} parameters on {len(lg.locales())} locales", flush=True)
        batches = {"batch_size": options.batch_size, "seed": options.seed}
        trainer.fit(pairs(text[:-held_out], context, 1, shuffle=True, **batches), steps=options.steps)
        loss = trainer.evaluate(pairs(text[-held_out:], context, context, **batches))["loss"]
        print(f"held-out bits per byte: {loss / math.log(2):.3f}")
        written = sample(model.eval(), options.prompt.encode(), options.sample, options.temperature, options.seed)
        print(written.decode(errors="replace"))


if __name__ == "__main__":
    main()
