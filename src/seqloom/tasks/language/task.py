"""What word and character models do alike."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from seqloom.data.cache import digest
from seqloom.data.settings import StreamSettings, VocabularySize
from seqloom.data.text import tidy
from seqloom.data.vocabulary import END, KINDS, UNKNOWN, Vocabulary, learn_vocabulary
from seqloom.errors import require_within
from seqloom.models.language import LanguageModel
from seqloom.models.stack import State
from seqloom.search.sampling import sample
from seqloom.settings import Section, when
from seqloom.tasks.base import Showcase, Task, exp
from seqloom.tasks.language.corpus import TokenStream, batch_of, encode_lines, reading, split_lines
from seqloom.tasks.lines import log_probabilities, tidied, within_limit
from seqloom.tasks.settings import Settings
from seqloom.training.job import Metrics
from seqloom.training.settings import TrainSettings

LINE_TOKENS = 20_000
"""The longest line that `score` and `segment` take whole."""


class VocabSettings(Section):
    size: VocabularySize = 30_000
    """The most symbols to keep, the commonest first. Others become `<unk>`."""


class LanguageBatch(StreamSettings):
    rotate: Annotated[bool, when("batch.window")] = False
    """Start the streams at another place in the text each epoch."""


class LanguageTrain(TrainSettings):
    metric: Literal["loss", "perplexity"] = "loss"  # type: ignore[assignment]
    """What picks the best model, and what patience and the schedule watch."""


class LanguageSettings(Settings):
    train: LanguageTrain
    batch: LanguageBatch
    vocab: VocabSettings = VocabSettings()


S = TypeVar("S", bound=LanguageSettings)


class LanguageTask(Task[S, LanguageModel]):
    unit: ClassVar[str]
    """The kind of vocabulary."""
    vocabulary: Vocabulary

    @abstractmethod
    def lines(self, path: str) -> Iterator[str]:
        """The lines of a file that the model is to predict."""

    @property
    def _rules(self) -> Any:
        return self.settings.data.model_dump(exclude={"train", "valid", "test"})

    def learn_assets(self) -> None:
        path = self.training_path
        origin, size = [digest(path), self._rules], self.settings.vocab.size
        self.vocabulary = learn_vocabulary(self.unit, size, origin, lambda: self.lines(path))

    def load_assets(self, folder: Path) -> None:
        self.vocabulary = KINDS[self.unit].load(folder)

    def save_assets(self, folder: Path) -> None:
        self.vocabulary.save(folder)

    def read(self, path: str) -> TokenStream:
        text, sources = encode_lines(self.lines(path), self.vocabulary, path, self._rules)
        return TokenStream(text, self.settings.batch, None, sources)

    def read_training(self, path: str, hold_out: bool) -> tuple[TokenStream, TokenStream | None]:
        whole, batch, valid = self.read(path), self.settings.batch, None
        text, seed = whole.text, self.settings.train.seed
        if hold_out:
            text, held = split_lines(text)
            valid = TokenStream(held, batch, None, whole.sources)
        return TokenStream(text, batch, seed, whole.sources, batch.rotate), valid

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return super().metrics(sums) | {
            "perplexity": exp(sums["loss"] / sums["tokens"]),
            "unknown_share": sums["unknown"] / sums["tokens"],
        }

    def showcase(self, dataset: TokenStream) -> Showcase:
        samples = [(self.generate(temperature=0.8, seed=seed),) for seed in range(3)]
        return Showcase(("Sampled text",), samples)

    def score(self, lines: Iterable[str], *, first_line: int = 1) -> list[float]:
        """Each line's log-probability in nats, its end included, from a fresh state."""
        encoded = self.encode(lines, first_line)
        lengths = [len(ids) for ids in encoded]
        return log_probabilities(self, lengths, lambda items: batch_of([encoded[i] for i in items]))

    def generate(
        self,
        prompt: str = "",
        *,
        length: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> str:
        """The prompt and `length` sampled tokens after it. Temperature 0 takes the likeliest."""
        length = (100 if self.unit == "words" else 400) if length is None else length
        require_within("the length", length, 0, 10**7)
        require_within("the temperature", temperature, 0, 1000)
        require_within("top-k", top_k, 0, 10**9)
        require_within("the seed", seed, 0, 2**63 - 1)
        prompt = tidy(prompt)
        context = [t for ids in self.vocabulary.encode(prompt.split("\n")) for t in (END, *ids)]
        carries = self.settings.batch.window > 0

        def step(tokens: Sequence[int], state: State) -> tuple[Tensor, State]:
            if not carries and END in tokens:  # trained on lines, each from a fresh state
                tokens, state = tokens[len(tokens) - 1 - tokens[::-1].index(END) :], {}
            flow, state = self.model.features(reading(tokens), state)
            logits = self.model.head.softmax(self.model.head.readout(flow[0][-1:]))[0]
            logits[UNKNOWN] = -torch.inf
            return logits, state

        with self.inference():
            tokens = sample(step, context, State(), temperature=temperature, top_k=top_k, seed=seed)
            return self.continued(prompt, list(islice(tokens, length)))

    @abstractmethod
    def continued(self, prompt: str, tokens: list[int]) -> str: ...

    def encode(self, lines: Iterable[str], first_line: int) -> list[list[int]]:
        return within_limit(self.vocabulary.encode(tidied(lines)), LINE_TOKENS, first_line)
