"""The BERT task."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from seqloom.data import dataset
from seqloom.data.cache import cached
from seqloom.data.layout import RowMajor
from seqloom.data.plans import similar_lengths
from seqloom.data.sequences import watched
from seqloom.data.wordpiece import WordPieces
from seqloom.errors import InputError, log, require_within
from seqloom.models.bert import Bert, MaskedBatch
from seqloom.models.blocks import BlockShape
from seqloom.tasks.base import Picture, Showcase, Task
from seqloom.tasks.bert.corpus import Documents, MaskedText, Shards
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.lines import tidied, within_limit
from seqloom.training.job import Metrics
from seqloom.training.weights import read_weights, to_bytes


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
        if (folder / "unigram.safetensors").exists():
            self.surprisals = (
                read_weights(folder / "unigram.safetensors")["surprisals"].numpy().copy()
            )

    def save_assets(self, folder: Path) -> None:
        self.vocabulary.save(folder)
        if self.surprisals is not None:
            (folder / "unigram.safetensors").write_bytes(
                to_bytes({"surprisals": torch.from_numpy(self.surprisals)})
            )

    def make_model(self) -> Bert:
        shape = self.settings.model
        blocks = BlockShape(
            *(
                shape.width,
                shape.heads,
                shape.ffn,
                shape.dropout,
                shape.dropout * shape.attention_dropout,
            ),
            pre_norm=False,
            attention_bias=True,
            activation=F.gelu,
            epsilon=shape.epsilon,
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
            kept = len(dataset.hold_out(count, "sentences", most=5000, scattered=False)[0])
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
        return train, valid and self._masked(valid, None)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        chosen = max(sums["chosen"], 1)
        ratios = {
            "masked_accuracy": ("correct", "chosen"),
            "mask_only_loss": ("hidden_loss", "hidden"),
            "unigram_loss": ("unigram_loss", "hidden"),
            "next_sentence_loss": ("order_loss", "pairs"),
            "next_sentence_accuracy": ("order_correct", "pairs"),
            "unknown_share": ("unknown", "tokens"),
        }
        found: Metrics = {
            "loss": sums["loss"] / chosen,
            "tokens": int(sums["tokens"]),
            "masked_accuracy": 0.0,
        }
        return found | {
            name: sums[a] / sums[b] for name, (a, b) in ratios.items() if a in sums and sums[b]
        }

    def fill_mask(
        self, lines: Iterable[str], *, top: int = 5, first_line: int = 1
    ) -> list[list[list[Candidate]]]:
        """For each line, for each `[MASK]` in it, the likeliest tokens with their probabilities."""
        require_within("the number of candidates", top, 1, len(self.vocabulary))
        encoded = within_limit(
            self.vocabulary.encode(tidied(lines)), self.settings.model.positions - 2, first_line
        )
        for number, ids in enumerate(encoded, first_line):
            if ids and self.vocabulary.mask not in ids:
                log.warning("line %d has no [MASK]", number)
        return self._fill(encoded, top)

    def showcase(self, dataset: MaskedText) -> Showcase:
        text, originals, masked = dataset.text, [], []
        for sentence in range(text.documents[0], min(text.documents[-1], text.documents[0] + 200)):
            ids = text.ids[text.sentences[sentence] : text.sentences[sentence + 1]][
                : min(40, self.settings.model.positions - 2)
            ].tolist()
            middle = len(ids) // 2
            if len(masked) < 6 and ids[middle] not in self.vocabulary.special:
                originals.append(self.vocabulary.symbols[ids[middle]])
                masked.append([*ids[:middle], self.vocabulary.mask, *ids[middle + 1 :]])
        guesses = [found[0] for found in self._fill(masked, min(5, len(self.vocabulary)))]
        samples = [
            (
                self.vocabulary.decode(ids),
                original,
                "  ".join(f"{c.token} {c.probability:.2f}" for c in found),
            )
            for ids, original, found in zip(masked, originals, guesses, strict=True)
        ]
        values = np.array([[candidate.probability for candidate in found] for found in guesses])
        cells = [[candidate.token for candidate in found] for found in guesses]
        picture = Picture(
            "The five best guesses for each hidden token", values, "rank", originals, cells
        )
        return Showcase(("Input", "Hidden", "Guesses"), samples, picture if masked else None)

    def _masked(self, text: Documents, seed: int | None) -> MaskedText:
        if not np.delete(text.counts(len(self.vocabulary)), self.vocabulary.special).any():
            raise InputError(f"{text.shards.path} has no word that the vocabulary knows")
        return MaskedText(text, self.vocabulary, self.surprisals, self.settings, seed)

    def _fill(self, encoded: Sequence[list[int]], top: int) -> list[list[list[Candidate]]]:
        vocabulary, none = self.vocabulary, np.zeros(0, dtype=np.int64)
        found: list[list[list[Candidate]]] = [[] for _ in encoded]

        def run(items: Any) -> None:
            layout = RowMajor([len(encoded[item]) + 2 for item in items])
            ids = np.array(
                [
                    t
                    for item in items
                    for t in (vocabulary.start, *encoded[item], vocabulary.separator)
                ]
            )
            chosen = np.flatnonzero(ids == vocabulary.mask)
            batch = MaskedBatch(
                {}, len(ids), layout, ids, np.zeros_like(ids), chosen, none, none, none, none
            )
            (x,), _ = self.model.features(batch)
            for row, vector in zip(
                layout.rows[chosen], self.model.head.at_chosen(batch, x), strict=True
            ):
                probabilities, tokens = self.model.head.words(vector).softmax(0).topk(top)
                best = zip(tokens.tolist(), probabilities.tolist(), strict=True)
                found[items[row]].append(
                    [Candidate(vocabulary.symbols[token], p) for token, p in best]
                )

        with self.inference() as lanes:
            lanes.map(
                run, similar_lengths([len(ids) for ids in encoded], self.settings.batch.eval_size)
            )
        return found
