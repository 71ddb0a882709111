"""Going on from many prompts at once, until each answer ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqloom.data.corpora import key_of
from seqloom.parallel.lanes import Lanes
from seqloom.search.sampling import Sampling
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.reading import Stack, Texts
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer

_KEPT_NUMBERS = 2**28  # of keys and values, if every answer in a batch reaches its limit


class Answer(NamedTuple):
    ids: list[int]
    has_ended: bool


@dataclass(frozen=True)
class Answerer:
    """What is drawn for a prompt depends on that prompt and the seed alone."""

    model: TextModel
    stack: Stack
    tokenizer: TextTokenizer
    sampling: Sampling

    def answer_all(
        self, prompts: Sequence[list[int]], limits: Sequence[int], size: int, lanes: Lanes
    ) -> list[Answer]:
        """Answer in batches of that size, each prompt with at most its limit of tokens."""

        def run(items: list[int]) -> list[Answer]:
            return self.answer([prompts[x] for x in items], [limits[x] for x in items])

        size = min(size, -(-len(prompts) // lanes.count))
        return lanes.map_batches(run, list(self._batches(prompts, limits, size)))

    def answer(
        self,
        prompts: Sequence[list[int]],
        limits: Sequence[int],
        on_ids: Callable[[list[int]], object] | None = None,
    ) -> list[Answer]:
        """Answer one batch. `on_ids` is shown the first answer as it grows."""
        tokenizer = self.tokenizer
        limits = [
            min(limit, tokenizer.longest + 1 - len(prompt))
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        keys = [key_of(np.array(prompt, "<i8").tobytes()) % 2**63 for prompt in prompts]
        generators = [np.random.default_rng([self.sampling.seed, key]) for key in keys]
        answers = [Answer([], False) for _ in prompts]
        texts = Texts(self.model, self.stack, prompts, limits)
        active = list(range(len(prompts)))
        while True:
            rows = texts.logits[:, : len(tokenizer)]
            going = []
            for item, logits in zip(active, rows, strict=True):
                token, ids = self.sampling.draw(logits, generators[item]), answers[item].ids
                if token in tokenizer.stop_ids:
                    answers[item] = Answer(ids, True)
                elif len(ids) < limits[item]:
                    ids.append(token)
                    going += [item] if len(ids) < limits[item] else []
            if on_ids:
                on_ids(answers[0].ids)
            if not (active := going):
                return answers
            texts.read(np.array([answers[item].ids[-1] for item in active]), np.array(active))

    def _batches(
        self, prompts: Sequence[list[int]], limits: Sequence[int], size: int
    ) -> Iterator[list[int]]:
        """Put together the prompts that begin alike."""
        room = _KEPT_NUMBERS // (len(self.model.layers) * self.model.kept_width)
        batch: list[int] = []
        tokens = 0
        for item in sorted(range(len(prompts)), key=prompts.__getitem__):
            own = min(len(prompts[item]) + limits[item], self.tokenizer.longest)
            if batch and (len(batch) == size or tokens + own > room):
                yield batch
                batch, tokens = [], 0
            batch.append(item)
            tokens += own
        if batch:
            yield batch
