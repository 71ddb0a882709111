"""For the report: some predictions, the figures of each label, and the commonest confusions."""

from collections.abc import Iterator

from seqloom.formats.text import single_spaced
from seqloom.tasks.encoder.labels.corpus import LabelledText
from seqloom.tasks.encoder.labels.scores import (
    Labels,
    Tally,
    by_each_of_several,
    by_entity_type,
    by_label,
    confusions,
)
from seqloom.tasks.encoder.labels.task import ClassTask, LabelTask, NumberTask, SeveralTask
from seqloom.tasks.loaded import inference
from seqloom.tasks.samples import Samples, Table

_SAMPLES = 8
_CONFUSIONS = 10
_SHOWN_CHARACTERS = 400
_UNSEEN = "(one that training lacks)"
_FIGURES = ("Count", "Precision", "Recall", "F1")


def show_labels(task: ClassTask | SeveralTask | NumberTask, dataset: LabelledText) -> Samples:
    true = dataset.true_labels()
    with inference(task.model) as lanes:
        predicted = task.predict(dataset, lanes)
    places = range(0, len(true), -(-len(true) // _SAMPLES))  # the file may be sorted by label
    examples = dataset.text.examples(dataset.examples.items[places])
    samples = [
        tuple(
            single_spaced(" ".join(x))[:_SHOWN_CHARACTERS]
            for x in (example.texts, true[place] or example.labels, predicted[place])
        )
        for place, example in zip(places, examples, strict=True)
    ]
    tables = list(_tables(true, predicted, task, _nameable(dataset, true)))
    return Samples(("Text", "True", "Predicted"), samples, tables=tables)


def _nameable(dataset: LabelledText, true: Labels) -> set[str]:
    """Collect the labels that are no stray texts, as those of misread columns or rows would be."""
    known = set(dataset.assets.labels)
    seen = [label for labels in true for label in labels]
    return known if sum(label in known for label in seen) > len(seen) / 2 else set()


def _tables(true: Labels, predicted: Labels, task: LabelTask, known: set[str]) -> Iterator[Table]:
    def named(label: str) -> str:
        return label if label in known else _UNSEEN

    if not known:
        return
    if isinstance(task, SeveralTask):
        rows = _rows(by_each_of_several(true, predicted))
        yield Table("Each label", ("Label", *_FIGURES), [(named(x), *rest) for x, *rest in rows])
        return
    errors = [
        (*map(named, pair), f"{n:,}")
        for pair, n in confusions(true, predicted).most_common()
        if len(set(pair)) > 1
    ]
    if errors:
        yield Table(
            "The commonest confusions", ("True", "Predicted", "Times"), errors[:_CONFUSIONS]
        )
    if "f1" in task.own_metrics:
        yield Table(
            "Each type of entity", ("Type", *_FIGURES), _rows(by_entity_type(true, predicted))
        )
    rows = [(named(label), *figures) for label, *figures in _rows(by_label(true, predicted))]
    yield Table("Each label", ("Label", *_FIGURES), rows)


def _rows(tallies: dict[str, Tally]) -> list[tuple[str, ...]]:
    """List the worst first."""
    return [
        (name, f"{x.true:,}", f"{x.precision:.3f}", f"{x.recall:.3f}", f"{x.f1:.3f}")
        for name, x in sorted(tallies.items(), key=lambda item: item[1].f1)
    ]
