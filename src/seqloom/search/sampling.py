"""Drawing a sequence from a model, a token at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

S = TypeVar("S")


def sample(
    step: Callable[[Sequence[int], S], tuple[Tensor, S]],
    prompt: Sequence[int],
    state: S,
    *,
    temperature: float,
    top_k: int,
    seed: int,
) -> Iterator[int]:
    """Yield tokens without end.

    `step` reads some tokens and gives the (vocabulary,) logits of the next one. A `temperature`
    of 0 always takes the likeliest token, and a `top_k` of 0 draws from them all.
    """
    generator = torch.Generator().manual_seed(seed)
    tokens = prompt
    while True:
        logits, state = step(tokens, state)
        candidates = 1 if temperature == 0 else min(top_k or len(logits), len(logits))
        top_logits, top_ids = logits.cpu().double().topk(candidates)
        weights = ((top_logits - top_logits[0]) / (temperature or 1)).exp()
        token = int(top_ids[torch.multinomial(weights, 1, generator=generator)])
        yield token
        tokens = [token]
