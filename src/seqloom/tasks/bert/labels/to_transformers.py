"""A classifier or a tagger, for the pipelines of Hugging Face's transformers."""

from pathlib import Path

from seqloom.runs.weights import weights_of
from seqloom.tasks.bert.to_transformers import write_encoder
from seqloom.tasks.builder import Bundle


def write(bundle: Bundle, folder: Path) -> None:
    head = bundle.model.head
    labels = bundle.assets.labels
    weights = weights_of(bundle.model) | {"head.output.weight": head.output.weight * head.rate}
    kind = "Token" if head.pooler is None else "Sequence"
    config = {
        "architectures": [f"BertFor{kind}Classification"],
        "problem_type": "single_label_classification",
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
    }
    write_encoder(bundle, folder, weights, config, bundle.settings.longest)
