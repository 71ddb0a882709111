"""Building a classifier or a tagger, from a trained encoder or from nothing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.data.holding_out import HoldingOut, Split, hold_out
from seqloom.data.layout import Indices
from seqloom.errors import InputError, log, quoted
from seqloom.formats.conll import mark_entities
from seqloom.formats.tables.texts import doubtful_labels, is_whole_number, plain_label
from seqloom.runs.outcome import Baseline
from seqloom.runs.weights import inherit, weights_of
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, TextBuilder, extend_tokenizer
from seqloom.tasks.encoder.labels.classifier import Classifier
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.examples import (
    LabelAssets,
    LabelledCorpora,
    find_tables,
    respelled,
)
from seqloom.tasks.encoder.labels.findings import (
    find_conflicts,
    find_empty_texts,
    find_misread_columns,
    find_stray_tags,
    find_unseen_labels,
)
from seqloom.tasks.encoder.labels.samples import show_labels
from seqloom.tasks.encoder.labels.settings import ClassifySettings, LabelSettings, TagSettings
from seqloom.tasks.encoder.labels.tagging.parts import find_tagged_files
from seqloom.tasks.encoder.labels.tagging.tagger import Tagger
from seqloom.tasks.encoder.labels.task import Labeller, LabelTask
from seqloom.tasks.encoder.model import STD
from seqloom.tasks.encoder.vocabulary import Folding, make_tokenizer
from seqloom.tasks.encoder.wordpiece import WordPieces
from seqloom.tasks.samples import Samples
from seqloom.terminal import command_line

S = TypeVar("S", bound=LabelSettings)

_RATE_TIMES_SIZE = 0.4
"""A fine-tuning rate times the encoder's layers and width. It gives BERT base 0.000043."""
_HEAD_RATE = 0.004
_LARGE_EMBEDDING = 4_000_000


class LabelBuilder(TextBuilder[S, LabelAssets, Labeller, LabelledCorpora]):
    """Does what is the same for texts and for words."""

    exports = {"transformers": "seqloom.tasks.encoder.labels.loaded"}
    is_on_hub = True
    starts_from = ("bert", "classify", "tag")
    baselines = (
        Baseline("f1", "entity F1", "silence_f1", "finding no entity", True),
        Baseline("accuracy", "accuracy", "majority_accuracy", "the commonest label", True),
    )
    enough_data = 5000, "tokens"

    pools: ClassVar[bool]
    """Whether a whole text gets one label, and not each of its words."""

    @classmethod
    def implied_by(cls, source: Bundle) -> Flat:
        """A trained encoder wants a gentle rate, and the gentler the larger it is."""
        shape = source.settings.model
        lr = min(_RATE_TIMES_SIZE / (shape.layers * shape.width), _HEAD_RATE)
        is_large = len(source.assets.tokenizer) * shape.width > _LARGE_EMBEDDING
        return {
            "optimizer.name": "adamw",
            "optimizer.lr": float(f"{lr:.2g}"),
            "optimizer.weight_decay": 0.01,
            "model.head_rate": min(round(_HEAD_RATE / lr), 1000),
            "train.subword_dropout": 0,
            "train.token_dropout": 0,
            "train.freeze_words": is_large,
        }

    def learn_assets(self) -> LabelAssets:
        vocab = self.settings.vocab
        return self._assets_with(make_tokenizer(vocab, self.training_origin, self._training_lines))

    def adapt_assets(self, assets: Any) -> LabelAssets:
        size = self.settings.vocab.size
        return self._assets_with(extend_tokenizer(assets.tokenizer, self._training_lines(), size))

    def load_assets(self, folder: Path) -> LabelAssets:
        return LabelAssets.load(folder)

    def read(self, assets: LabelAssets, paths: Sequence[str]) -> LabelledText:
        text = self.open(paths)
        if text.has_pairs != assets.has_pairs:
            kinds = ["single texts", "pairs"]
            raise InputError(
                f"{text.name} is read as {kinds[text.has_pairs]}, but the model is trained on "
                f"{kinds[assets.has_pairs]}; name the columns to read with data.columns"
            )
        self._refuse_doubtful(text, assets.labels)
        return self._dataset(text, None, assets, seed=None)

    def read_training(self, assets: LabelAssets) -> tuple[LabelledText, LabelledText | None]:
        text = self.training_text
        train = self._dataset(text, self.training_items, assets, self.settings.train.seed)
        split = self.split
        return train, self._dataset(text, split.held_out, assets, seed=None) if split else None

    def findings(self, splits: Splits) -> list[Finding]:
        found = super().findings(splits)
        for name, dataset in splits.in_words().items():
            found += find_unseen_labels(dataset, name)
        return found

    def make_model(self, assets: LabelAssets) -> Labeller:
        model = Labeller(len(assets.tokenizer), len(assets.labels), self.settings.model, self.pools)
        model.embeddings.words.requires_grad_(not self.settings.train.freeze_words)
        return model

    @torch.no_grad()
    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        """Take the encoder. A model of this task also hands on what it knows of the same labels."""
        model = bundle.model
        new_words = model.embeddings.words.weight[len(source.assets.tokenizer) :]
        drawn = new_words / STD
        for part in "embeddings", "encoder":
            inherit(*(weights_of(getattr(x, part)) for x in (model, source.model)))
        if self.settings.train.freeze_words:  # they will not move, so they must differ at once
            new_words += drawn * source.model.embeddings.words.weight.std()
        model.head.reset()
        if source.settings.task != self.settings.task:
            return
        if self.pools:
            model.head.pooler.load_state_dict(source.model.head.pooler.state_dict())
        old_rows = {label: row for row, label in enumerate(source.assets.labels)}
        for name, weight in model.head.output.named_parameters():
            for row, label in enumerate(respelled(bundle.assets.labels, source.assets.labels)):
                if label in old_rows:
                    weight[row] = getattr(source.model.head.output, name)[old_rows[label]]

    def make_task(self, model: Labeller, assets: LabelAssets) -> LabelTask:
        has_entities = not self.pools and mark_entities(assets.labels)
        if self.settings.train.metric == "f1" and not has_entities:
            raise InputError(
                f"train.metric=f1 is for entities in BIO tags, but the labels are "
                f"{quoted(assets.labels)}; choose accuracy or macro_f1"
            )
        return LabelTask(model, self.settings.train, has_entities)

    def samples(self, bundle: Bundle, dataset: LabelledText) -> Samples:
        return show_labels(self.make_task(bundle.model, bundle.assets), dataset)

    def choose_held_out(self, examples: ExampleIndex) -> Split:
        return hold_out(examples, self.holding_out, strata=self.training_text.rarest_labels())

    def _training_lines(self) -> Iterator[str]:
        return (" ".join(texts) for texts, _ in self.training_text.examples(self.training_items))

    def _assets_with(self, tokenizer: WordPieces) -> LabelAssets:
        text = self.training_text
        self._refuse_doubtful(text, [])
        counts = self._classes_of(text)
        labels = sorted(counts)
        if len(labels) < 2:
            raise InputError(
                f"{text.name} has only one label to train on, {quoted(labels)}; if that is the "
                "wrong column, name the right ones with data.columns"
            )
        return LabelAssets(tokenizer, labels, counts.most_common(1)[0][0], text.has_pairs)

    def _classes_of(self, text: LabelledCorpora) -> Counter[str]:
        """Count the training labels, each under its commonest spelling.

        In tags other than those of entities, case may tell two apart.
        """
        counts = text.count_labels(self.training_items).tolist()
        spellings = +Counter(dict(zip(text.names, counts, strict=True)))
        if not (self.pools or mark_entities(text.names)):
            return spellings
        are_numbers = all(map(is_whole_number, spellings))
        usual: dict[str, str] = {}
        classes: Counter[str] = Counter()
        for name, count in spellings.most_common():
            plain = plain_label(name)
            classes[usual.setdefault(plain, plain if are_numbers else name)] += count
        if others := [name for name in spellings if name not in classes and not are_numbers]:
            meant = respelled(others, list(classes))
            log.info("%s: reading the labels %s as %s", text.name, quoted(others), quoted(meant))
        return classes

    def _refuse_doubtful(self, text: LabelledCorpora, known: list[str]) -> None:
        """Ask about a label that may mean no label, unless the model has it as a class."""
        if not self.pools or self.settings.data.unlabelled != "auto":
            return
        names = dict(zip(respelled(text.names, known), text.names, strict=True))
        if doubtful := [x for x in doubtful_labels([*names, *known]) if x not in known]:
            setting = command_line(f"data.unlabelled={','.join(doubtful)}")
            raise InputError(
                f"{text.first_with(names[doubtful[0]])}: the label {doubtful[0]!r} may be a class, "
                f"or mean that the row has no label. To leave such rows out, set {setting}; to "
                "keep them as a class, set data.unlabelled= with nothing after it"
            )

    def _dataset(
        self, text: LabelledCorpora, items: Indices | None, assets: LabelAssets, seed: int | None
    ) -> LabelledText:
        dataset = LabelledText(text, items, assets, self.settings, self.pools, seed)
        if len(dataset.shortened):
            log.warning(
                "%s: %s of the texts had more than %d tokens, and lost their ends (%s); see "
                "data.max_length",
                text.name,
                f"{len(dataset.shortened):,}",
                self.settings.longest,
                text.name_lines(dataset.shortened),
            )
        return dataset


class ClassifyBuilder(LabelBuilder[ClassifySettings]):
    settings_class = ClassifySettings
    loaded_class = Classifier
    headlines = {"accuracy": "accuracy"}
    holding_out = HoldingOut("texts", most=2000)
    pools = True

    def open(self, paths: Sequence[str]) -> LabelledCorpora:
        return LabelledCorpora(
            paths, partial(find_tables, data=self.settings.data), Folding.of(self.settings.vocab)
        )

    def findings(self, splits: Splits) -> list[Finding]:
        named = splits.in_words()
        found = [*find_misread_columns(named["training"]), *super().findings(splits)]
        for name, dataset in named.items():
            if name == "training" or dataset.text is not named["training"].text:
                found += [*find_conflicts(dataset, name), *find_empty_texts(dataset, name)]
        return found


class TagBuilder(LabelBuilder[TagSettings]):
    settings_class = TagSettings
    loaded_class = Tagger
    headlines = {"f1": "entity F1", "accuracy": "accuracy"}
    holding_out = HoldingOut("sentences", most=2000)
    pools = False

    def open(self, paths: Sequence[str]) -> LabelledCorpora:
        return LabelledCorpora(
            paths,
            partial(find_tagged_files, data=self.settings.data),
            Folding.of(self.settings.vocab),
        )

    def findings(self, splits: Splits) -> list[Finding]:
        return [*find_stray_tags(splits.in_words()["training"]), *super().findings(splits)]
