"""Building a classifier or a tagger, from a trained encoder or from nothing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from seqloom.data.corpora import ExampleIndex
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.data.holding_out import HoldingOut, Split, hold_out
from seqloom.data.layout import Indices
from seqloom.errors import InputError, log, quoted
from seqloom.formats.conll import mark_entities
from seqloom.formats.tables.labels import (
    LabelKind,
    is_whole_number,
    kind_of_labels,
    number_in,
    plain_label,
)
from seqloom.formats.tables.texts import doubtful_labels
from seqloom.pretrained.tuning import HIGHEST_RATE
from seqloom.runs.outcome import Baseline
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.assets import EncoderAssets
from seqloom.tasks.encoder.builder import EncoderBuilder
from seqloom.tasks.encoder.labels.classifier import Classifier
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.examples import (
    LabelAssets,
    LabelledCorpora,
    Outputs,
    count_meanings,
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
from seqloom.tasks.encoder.labels.model import BertLabeller, Labeller, StockLabeller
from seqloom.tasks.encoder.labels.samples import show_labels
from seqloom.tasks.encoder.labels.settings import ClassifySettings, LabelSettings, TagSettings
from seqloom.tasks.encoder.labels.tagged_files import find_tagged_files
from seqloom.tasks.encoder.labels.tagger import Tagger
from seqloom.tasks.encoder.labels.task import TASKS
from seqloom.tasks.encoder.vocabulary import Folding
from seqloom.tasks.samples import Samples
from seqloom.terminal import command_line

S = TypeVar("S", bound=LabelSettings)

VALUE = "value"
"""The label of the one output of a model of numbers."""
_IN_WORDS = {
    "several": "a list of labels (data.label_kind)",
    "number": "a number (data.label_kind)",
}


class LabelBuilder(EncoderBuilder[S, LabelAssets, Labeller, LabelledCorpora]):
    """Does what is the same for texts and for words."""

    baselines = (
        Baseline("f1", "entity F1", "silence_f1", "finding no entity", True),
        Baseline("accuracy", "accuracy", "majority_accuracy", "the commonest label", True),
        Baseline("micro_f1", "micro F1", "majority_f1", "the commonest label", True),
        Baseline("rmse", "RMSE", "mean_rmse", "the mean", False),
    )

    pools: ClassVar[bool]
    """Whether a whole text gets one label, and not each of its words."""

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        implied = super().implied_by(source, chosen)
        return implied | {
            "model.head_rate": min(round(HIGHEST_RATE / implied["optimizer.lr"]), 1000),
            "train.subword_dropout": 0,
            "train.token_dropout": 0,
        }

    def load_assets(self, folder: Path) -> LabelAssets:
        return LabelAssets.load(folder)

    def read(self, assets: LabelAssets, paths: Sequence[str]) -> LabelledText:
        text = self.open(paths)
        if assets.has_pairs not in (None, text.has_pairs):
            kinds = ["single texts", "pairs"]
            raise InputError(
                f"{text.name} is read as {kinds[text.has_pairs]}, but the model is trained on "
                f"{kinds[not text.has_pairs]}; name the columns to read with data.columns"
            )
        if assets.outputs.kind != "number":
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
        parts = len(assets.tokenizer), assets.outputs, self.settings.model, self.pools
        model = StockLabeller(assets.config, *parts) if assets.config else BertLabeller(*parts)
        return self.with_words_as_set(model)

    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        """Take the encoder. A model of this task also hands on what it knows of the same labels."""
        super().inherit(bundle, source)
        bundle.model.head.reset()
        if source.settings.task == self.settings.task:
            rows = _shared_rows(bundle.assets.outputs, source.assets.outputs)
            bundle.model.head.take_over(source.model.head, list(rows), list(rows.values()))

    def can_do_task(self, source: Bundle, assets: LabelAssets) -> bool:
        if not super().can_do_task(source, assets):
            return False
        return len(_shared_rows(assets.outputs, source.assets.outputs)) == len(assets.labels)

    def make_task(self, model: Labeller, assets: LabelAssets) -> Any:
        task = TASKS[assets.outputs.kind](model, self.settings, assets.labels)
        if (metric := self.settings.train.metric) not in ("loss", *task.own_metrics):
            purpose = "is for entities in BIO tags" if metric == "f1" else "is for another kind"
            raise InputError(
                f"train.metric={metric} {purpose}, but the labels are {quoted(assets.labels)}; "
                f"choose {' or '.join(task.own_metrics)}"
            )
        thresholds = getattr(self.settings.decode, "thresholds", None)
        if thresholds and assets.outputs.kind != "several":
            raise InputError("decode.thresholds has no effect unless a text has several labels")
        if thresholds and len(thresholds) not in (1, len(assets.labels)):
            raise InputError(f"decode.thresholds needs one number, or {len(assets.labels)}")
        if self.settings.decode.temperature and assets.outputs.kind == "number":
            raise InputError("decode.temperature has no effect on a number")
        return task

    def samples(self, bundle: Bundle, dataset: LabelledText) -> Samples:
        return show_labels(self.make_task(bundle.model, bundle.assets), dataset)

    @cached_property
    def training_kind(self) -> LabelKind:
        kind: Any = getattr(self.settings.data, "label_kind", "class")
        text = self.training_text
        return kind_of_labels(text.names, text.name) if kind == "auto" else kind

    def choose_held_out(self, examples: ExampleIndex) -> Split:
        strata = self.training_text.rarest_labels() if self.training_kind == "class" else None
        return hold_out(examples, self.holding_out, strata=strata)

    def training_lines(self) -> Iterator[str]:
        return (" ".join(texts) for texts, _ in self.training_text.examples(self.training_items))

    def assets_with(self, encoder: EncoderAssets, source: EncoderAssets | None) -> LabelAssets:
        theirs = source.outputs if isinstance(source, LabelAssets) else None
        return LabelAssets(encoder.tokenizer, self._outputs(theirs), origin=encoder.origin)

    def _kind_beside(self, theirs: Outputs | None) -> LabelKind:
        """A few corrections may look like classes, where the start has another kind of label."""
        names = self.training_text.names
        if not theirs or getattr(self.settings.data, "label_kind", None) != "auto":
            return self.training_kind
        if theirs.kind == "number" and None not in map(number_in, names):
            return "number"
        is_known = set(respelled(names, theirs.labels)) <= set(theirs.labels)
        return "several" if theirs.kind == "several" and is_known else self.training_kind

    def _outputs(self, theirs: Outputs | None) -> Outputs:
        """If the start has every label of the data, the model keeps its other labels too."""
        text, kind = self.training_text, self._kind_beside(theirs)
        if kind != "class":
            log.info("%s: reading each label as %s", text.name, _IN_WORDS[kind])
        if kind == "number":
            values = text.numbers()[text.labels_of(self.training_items)]
            if (values[values < 0] == -1).all():
                self._refuse_doubtful(text, [])
            if not np.ptp(values):
                raise _only_one(text, [f"{values[0]:g}"])
            return Outputs([VALUE], "", text.has_pairs, kind, [values.mean()], values.std())
        if kind == "class":
            text.refuse_too_many(text.names, text.names)
        self._refuse_doubtful(text, [])
        counts = self._classes_of(text, kind)
        labels = sorted(counts)
        if theirs and theirs.kind == kind:
            shared = set(respelled(labels, theirs.labels))
            if shared <= set(theirs.labels):
                labels = sorted({*labels, *set(theirs.labels) - shared})
        if len(labels) < (2 if kind == "class" else 1):
            raise _only_one(text, labels)
        if kind == "class":
            return Outputs(labels, counts.most_common(1)[0][0], text.has_pairs)
        rows = len(self.training_items)
        odds = [math.log((counts[x] + 0.5) / (max(rows - counts[x], 0) + 0.5)) for x in labels]
        return Outputs(labels, "", text.has_pairs, kind, odds)

    def _classes_of(self, text: LabelledCorpora, kind: LabelKind) -> Counter[str]:
        """Count the training labels, each under its commonest spelling.

        In tags other than those of entities, case may tell two apart.
        """
        meanings = text.meanings(kind, [])
        spellings = count_meanings(meanings, text.count_labels(self.training_items))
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
    headlines = {"accuracy": "accuracy", "micro_f1": "micro F1", "spearman": "Spearman"}
    holding_out = HoldingOut("texts", most=2000)
    pools = True

    def open(self, paths: Sequence[str]) -> LabelledCorpora:
        return LabelledCorpora(
            paths, partial(find_tables, data=self.settings.data), Folding.of(self.settings.vocab)
        )

    def findings(self, splits: Splits) -> list[Finding]:
        named = splits.in_words()
        are_classes = named["training"].kind == "class"
        found = list(find_misread_columns(named["training"])) if are_classes else []
        found += super().findings(splits)
        for name, dataset in named.items():
            if name == "training" or dataset.text is not named["training"].text:
                found += find_conflicts(dataset, name) if are_classes else ()
                found += find_empty_texts(dataset, name)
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


def _shared_rows(ours: Outputs, theirs: Outputs) -> dict[int, int]:
    """Map each of our outputs that another model has to its row there."""
    rows = {label: row for row, label in enumerate(theirs.labels) if ours.kind == theirs.kind}
    labels = enumerate(respelled(ours.labels, theirs.labels))
    return {row: rows[label] for row, label in labels if label in rows}


def _only_one(text: LabelledCorpora, labels: list[str]) -> InputError:
    return InputError(
        f"{text.name} has only one label to train on, {quoted(labels)}; if that is the wrong "
        "column, name the right ones with data.columns"
    )
