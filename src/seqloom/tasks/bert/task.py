"""The BERT task."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from seqloom.data import dataset
from seqloom.data.arrays import Ints
from seqloom.data.cache import cached
from seqloom.data.layout import RowMajor
from seqloom.data.sequences import watched
from seqloom.errors import InputError, log, require_within
from seqloom.models.bert import Bert, MaskedBatch
from seqloom.tasks.base import Picture, Showcase, Task
from seqloom.tasks.batched import map_batched
from seqloom.tasks.bert.corpus import Documents, MaskedText, Shards
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.lines import tidied, within_limit
from seqloom.training.job import Metrics
from seqloom.training.weights import read_weights, to_bytes

_UNIGRAM = "unigram.safetensors"
_RATIOS = {
    "mask_only_loss": ("hidden_loss", "hidden"),
    "unigram_loss": ("unigram_loss", "hidden"),
    "next_sentence_loss": ("order_loss", "pairs"),
    "next_sentence_accuracy": ("order_correct", "pairs"),
    "unknown_share": ("unknown", "tokens"),
}


class Candidate(NamedTuple):
    token: str
    probability: float


class BertTask(Task[BertSettings, Bert]):
    settings_class = BertSettings
    rising = ("masked_accuracy",)
    vocabulary: WordPieces
    surprisals: NDArray[Any] | None = None
    """Each token's loss under the training text's frequencies, which use no context."""

    def learn_assets(self) -> None:
        vocab = self.settings.vocab
        if vocab.file:
            self.vocabulary = WordPieces.read(Path(vocab.file), vocab.lower_case)
            return
        shards = Shards(self.training_path, self.settings.data)

        def build(folder: Path) -> None:
            lines = watched((text for _, text in shards.sentences()), "Learning the vocabulary")
            WordPieces.learn(lines, vocab.size, vocab.lower_case).save(folder)

        self.load_assets(cached(["wordpiece", vocab.size, vocab.lower_case, shards.origin], build))

    def load_assets(self, folder: Path) -> None:
        self.vocabulary = WordPieces.read(folder / "tokenizer.json")
        if (path := folder / _UNIGRAM).exists():
            self.surprisals = read_weights(path)["surprisals"].numpy().copy()

    def save_assets(self, folder: Path) -> None:
        self.vocabulary.save(folder)
        if self.surprisals is not None:
            tensors = {"surprisals": torch.from_numpy(self.surprisals)}
            (folder / _UNIGRAM).write_bytes(to_bytes(tensors))

    def make_model(self) -> Bert:
        shape = self.settings.model
        blocks = replace(
            shape.blocks(False), attention_bias=True, activation=F.gelu, epsilon=shape.epsilon
        )
        paired = self.settings.data.next_sentence
        return Bert(
            len(self.vocabulary),
            blocks,
            layers=shape.layers,
            positions=shape.positions,
            next_sentence=paired,
        )

    def read(self, path: str) -> MaskedText:
        return self._masked(Shards(path, self.settings.data).encode(self.vocabulary), None)

    def read_training(self, path: str, hold_out: bool) -> tuple[MaskedText, MaskedText | None]:
        text, valid = Shards(path, self.settings.data).encode(self.vocabulary), None
        count = len(text.sentences) - 1
        if hold_out:
            kept = len(dataset.hold_out(count, "sentences", most=5000, runs=1)[0])
            text, valid = text.between(0, kept), text.between(kept, count)
        counts = text.counts(len(self.vocabulary)) + 0.5
        counts[self.vocabulary.special] = 0.5  # they are never targets, so they get no real share
        self.surprisals = np.log(counts.sum() / counts)
        train = self._masked(text, self.settings.train.seed)
        if self.settings.data.next_sentence and len(text.documents) in (2, text.documents[-1] + 1):
            log.warning(
                "%s is one document, or has one sentence in each, so the next-sentence task "
                "teaches nothing; see data.layout and data.next_sentence",
                path,
            )
        return train, self._masked(valid, None) if valid else None

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        chosen = max(sums["chosen"], 1)
        always: Metrics = {
            "loss": sums["loss"] / chosen,
            "tokens": int(sums["tokens"]),
            "masked_accuracy": sums["correct"] / chosen,
        }
        return always | {
            name: sums[a] / sums[b] for name, (a, b) in _RATIOS.items() if a in sums and sums[b]
        }

    def fill_mask(
        self, lines: Iterable[str], *, top: int = 5, first_line: int = 1
    ) -> list[list[list[Candidate]]]:
        """For each line, for each `[MASK]` in it, the likeliest tokens with their probabilities."""
        require_within("the number of candidates", top, 1, len(self.vocabulary))
        longest = self.settings.model.positions - 2
        encoded = within_limit(self.vocabulary.encode(tidied(lines)), longest, first_line)
        for number, ids in enumerate(encoded, first_line):
            if ids and self.vocabulary.mask not in ids:
                log.warning("line %d has no [MASK]", number)
        return self._fill(encoded, top)

    def showcase(self, dataset: MaskedText) -> Showcase:
        text, vocabulary = dataset.text, self.vocabulary
        originals, masked = list[str](), list[list[int]]()
        longest = min(40, self.settings.model.positions - 2)
        offsets = text.sentences[text.documents[0] : text.documents[-1] + 1]
        for start, end in pairwise(offsets[:200]):
            ids = text.ids[start:end][:longest].tolist()
            middle = len(ids) // 2
            if len(masked) < 6 and ids[middle] not in vocabulary.special:
                originals.append(vocabulary.symbols[ids[middle]])
                masked.append([*ids[:middle], vocabulary.mask, *ids[middle + 1 :]])
        guesses = [found[0] for found in self._fill(masked, 5)]
        listed = ("  ".join(f"{token} {p:.2f}" for token, p in found) for found in guesses)
        samples = list(zip(map(vocabulary.decode, masked), originals, listed, strict=True))
        values = np.array([[candidate.probability for candidate in found] for found in guesses])
        cells = [[candidate.token for candidate in found] for found in guesses]
        title = "The five best guesses for each hidden token"
        picture = Picture(title, values, list("12345"), originals, cells)
        return Showcase(("Input", "Hidden", "Guesses"), samples, picture if masked else None)

    def _masked(self, text: Documents, seed: int | None) -> MaskedText:
        if not np.delete(text.counts(len(self.vocabulary)), self.vocabulary.special).any():
            raise InputError(f"{text.shards.path} has no word that the vocabulary knows")
        return MaskedText(text, self.vocabulary, self.surprisals, self.settings, seed)

    def _fill(self, encoded: Sequence[list[int]], top: int) -> list[list[list[Candidate]]]:
        vocabulary, head, none = self.vocabulary, self.model.head, np.zeros(0, dtype=np.int64)
        sequences = [[vocabulary.start, *ids, vocabulary.separator] for ids in encoded]

        def guesses(vector: Tensor) -> list[Candidate]:
            probabilities, tokens = head.words(vector).softmax(0).topk(top)
            best = zip(tokens.tolist(), probabilities.tolist(), strict=True)
            return [Candidate(vocabulary.symbols[token], p) for token, p in best]

        def run(items: Ints) -> list[list[list[Candidate]]]:
            layout = RowMajor([len(sequences[item]) for item in items])
            ids = np.concatenate([sequences[item] for item in items])
            chosen = np.flatnonzero(ids == vocabulary.mask)
            batch = MaskedBatch({}, len(ids), layout, ids, 0 * ids, chosen, none, none, none, none)
            vectors = head.at_chosen(batch, self.model.features(batch)[0][0])
            masks = np.bincount(layout.rows[chosen], minlength=len(items)).tolist()
            return [list(map(guesses, own)) for own in vectors.split(masks)]

        with self.inference() as lanes:
            return map_batched(run, list(map(len, sequences)), self.settings.batch.eval_size, lanes)
