"""Drawing sequences from a model, a token at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from seqloom.data.layout import Floats
from seqloom.errors import require_within
from seqloom.kernels.cpu.ranking import place_of_share
from seqloom.search.beam import DecoderStep, Hypothesis, length_penalty
from seqloom.search.constraints import Constraints

S = TypeVar("S")

_COLDEST = 1e-30  # float32 holds the logits over this


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 takes the likeliest token, and a `top_k` of 0 draws from them all.

    Of those, only the fewest that together have `top_p` of the probability are kept (Holtzman et
    al., 2020).
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_within("the temperature", self.temperature, 0, 1000)
        require_within("top-k", self.top_k, 0, 10**9)
        require_within("top-p", self.top_p, 0, 1)
        require_within("the seed", self.seed, 0, 2**63 - 1)

    def draw(self, logits: Floats, generator: np.random.Generator) -> int:
        """Draw one token, without sorting all of a large vocabulary."""
        likeliest = logits.argmax()
        if self.temperature == 0:
            return int(likeliest)
        if 0 < self.top_k < len(logits):
            ids = np.sort(np.argpartition(-logits, self.top_k)[: self.top_k])
            return int(ids[self.draw(logits[ids], generator)])
        weights = np.exp((logits - logits[likeliest]) / max(self.temperature, _COLDEST))
        if self.top_p == 1:
            return place_of_share(weights, generator.random())
        mass = weights.sum(dtype=float)
        likely = np.flatnonzero(weights >= min((1 - self.top_p) * mass / len(weights), 1))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        bounds = weights[order].cumsum(dtype=float)
        kept = order[: np.searchsorted(bounds, self.top_p * mass) + 1]
        return int(kept[place_of_share(weights[kept], generator.random())])

    def tokens(
        self, step: Callable[[Sequence[int], S], tuple[Floats, S]], prompt: Sequence[int], state: S
    ) -> Iterator[int]:
        """Yield tokens without end. `step` reads some, and gives the logits of the next one."""
        generator, tokens = np.random.default_rng(self.seed), prompt
        while True:
            logits, state = step(tokens, state)
            tokens = [self.draw(logits, generator)]
            yield tokens[0]


def sample_sentences(
    step: DecoderStep,
    output: Callable[[Tensor], Tensor],
    constraints: Constraints,
    seeds: Sequence[Sequence[int]],
    top_k: int,
    alpha: float,
    k: float,
) -> list[Hypothesis]:
    """Draw a hypothesis for each sentence of a batch, each token from among the `top_k` likeliest.

    It is scored as by beam search. What a sentence draws depends on its own seed alone.
    """
    generators = [np.random.default_rng(seed) for seed in seeds]
    owners = parents = np.arange(len(seeds))
    history = np.full((len(seeds), 1), constraints.end_id)
    log_probabilities = np.zeros(len(seeds))
    finished: dict[int, Hypothesis] = {}
    while len(owners):
        length = history.shape[1]
        states = step(history[:, -1], parents, owners)
        gains, tokens = constraints.extensions(output, states, history, owners, top_k)
        best = np.argsort(-gains, axis=1, kind="stable")[:, :top_k]
        noise = np.stack([generators[owner].gumbel(size=top_k) for owner in owners])
        rows = np.arange(len(owners))
        perturbed = gains[rows[:, None], best] + noise[:, : best.shape[1]]
        drawn = best[rows, perturbed.argmax(1)]
        log_probabilities[owners] += gains[rows, drawn]
        history = np.column_stack([history, tokens[rows, drawn]])

        goes_on = (history[:, -1] != constraints.end_id) & (length < constraints.limits[owners])
        for owner, ids in zip(owners[~goes_on], history[~goes_on], strict=True):
            score = log_probabilities[owner] / length_penalty(length, alpha, k)
            finished[owner] = Hypothesis(ids[ids != constraints.end_id].tolist(), float(score))
        parents = rows[goes_on]
        owners = owners[goes_on]
        history = history[goes_on]
    return [finished[sentence] for sentence in range(len(seeds))]
