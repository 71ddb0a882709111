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
    """Tokens without end. `step` reads some tokens and gives the logits for the next one."""
    generator = torch.Generator().manual_seed(seed)
    tokens = prompt
    while True:
        logits, state = step(tokens, state)
        kept = 1 if temperature == 0 else min(top_k or len(logits), len(logits))
        best, ids = logits.cpu().double().topk(kept)
        weights = ((best - best[0]) / (temperature or 1)).exp()
        tokens = [int(ids[torch.multinomial(weights, 1, generator=generator)])]
        yield tokens[0]
