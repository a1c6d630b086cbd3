"""The time that gpt takes for a token, early and late in a context of 512: with a cache, without, and in PyTorch.

Each token is one call, whose result the client waits for. All contenders are fed the same text, so that their logits
can be compared. A cached one has come to its first timed token a token at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio
from benchmarks.models import HEADS, WIDTH, gpt

CONTEXT, EARLY, LATE = 512, 50, 500
TOKENS = 20  # of a round, around the early or the late one
ROUNDS = 9
GOAL = 2.0
TEXT = np.random.default_rng(0).integers(0, 256, (1, CONTEXT), "uint8")

# Takes a token's position and the state before it. Gives the largest logit after it, and the next state.
Step = Callable[[int, Any], tuple[float, Any]]


def _model(nn: Any) -> Any:
    model = gpt(nn)
    model.positions = nn.Embedding(CONTEXT, WIDTH)
    return model.eval()


def _rounds(step: Step, state: Any, around: int) -> Round:
    first = around - TOKENS // 2
    for position in range(first) if state else ():
        _, state = step(position, state)

    def one_round() -> list[float]:
        logits, latest = [], state
        for position in range(first, first + TOKENS):
            logit, latest = step(position, latest)
            logits.append(logit)
        return logits if around == LATE else []

    return one_round


@contextmanager
def ours(weights: Path, locales: int, cached: bool, around: int) -> Iterator[Round]:
    @lg.jit
    def decode(token: lg.Tensor, caches: list[Any]) -> tuple[lg.Tensor, list[Any]]:
        x, new = model.tokens(token) + model.positions(caches[0].length), []
        for block, cache in zip(model.blocks, caches, strict=True):
            x, cache = block.step(x, cache)
            new.append(cache)
        return model.head(model.norm(x)).max(), new

    @lg.jit
    def read_again(text: lg.Tensor, position: lg.Tensor) -> lg.Tensor:
        """A causal model cannot see what follows the position, so one plan serves all tokens."""
        x = model.blocks(model.tokens(text) + model.positions.weight)
        return model.head(model.norm(x[:, position])).max()

    def step(position: int, caches: Any) -> tuple[float, Any]:
        logit, caches = decode(TEXT[:, position, None], caches) if cached else (read_again(TEXT, position), None)
        return logit.item(), caches

    with lg.local_cluster(locales) if locales else nullcontext(), lg.no_grad():
        model = _model(lg.nn)
        model.load_state_dict(dict(np.load(weights)))
        yield _rounds(step, cached and [block.init_cache(1, CONTEXT) for block in model.blocks], around)


@contextmanager
def with_torch(weights: Path, around: int) -> Iterator[Round]:
    """Eager, with a cache that is written in place, and attention to just the part that is filled."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)  # the products of one token are too small to share
    model, text = _model(torch.nn), torch.tensor(TEXT).long()
    model.load_state_dict({name: torch.tensor(array) for name, array in np.load(weights).items()})

    def step(position: int, caches: Any) -> tuple[float, Any]:
        x = model.tokens(text[:, position, None]) + model.positions.weight[position]
        for block, cache in zip(model.blocks, caches, strict=True):
            attention = block.attention
            projected = functional.linear(block.attention_norm(x), attention.in_proj_weight, attention.in_proj_bias)
            heads = projected.view(3, 1, HEADS, 1, -1)
            cache[:, :, :, position : position + 1] = heads[1:]
            mixed = functional.scaled_dot_product_attention(heads[0], *cache[:, :, :, : position + 1])
            x = x + attention.out_proj(mixed.view(1, 1, WIDTH))
            x = x + block.feed_forward(block.feed_forward_norm(x))
        return model.head(model.norm(x)).max().item(), caches

    with torch.inference_mode():
        yield _rounds(step, [torch.zeros(2, 1, HEADS, CONTEXT, WIDTH // HEADS) for _ in model.blocks], around)


def run(name: str, folder: Path) -> None:
    lg.random.seed(0)
    _model(lg.nn).save(weights := folder / "weights.npz")
    places = {"in process": 0, "2 locales": 2}
    contenders: dict[str, Contender] = {f"PyTorch, token {n}": partial(with_torch, weights, n) for n in (LATE, EARLY)}
    for place, locales in places.items():
        contenders |= {f"{place}, token {n}": partial(ours, weights, locales, True, n) for n in (EARLY, LATE)}
        contenders[f"{place}, no cache"] = partial(ours, weights, locales, False, LATE)
    timings = race(contenders, rounds=ROUNDS, units=TOKENS, tolerance=1e-4)
    for place in places:
        late = timings[f"{place}, token {LATE}"]
        report_ratio(f"{place}: time of token {LATE} over {EARLY}", late, timings[f"{place}, token {EARLY}"])
        report_ratio(f"{place}: speed-up over no cache", timings[f"{place}, no cache"], late)
        report_ratio(f"{place}: speed-up over PyTorch", timings[f"PyTorch, token {LATE}"], late)
    print(f"  the goal is that token {LATE} takes under {GOAL:g} times as long as token {EARLY}")
