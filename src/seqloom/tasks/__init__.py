"""The tasks. A family's folder has all that is its own, and this table names their builders."""

from importlib import import_module
from typing import TYPE_CHECKING

from seqloom.errors import InputError, suggestion

if TYPE_CHECKING:
    from seqloom.tasks.builder import Builder

TASKS = {
    "word-lm": "language.builder:WordBuilder",
    "char-lm": "language.builder:CharacterBuilder",
    "text-lm": "language.text_lm.builder:TextLMBuilder",
    "transformer": "translation.builder:TransformerBuilder",
    "gnmt": "translation.builder:GNMTBuilder",
    "acoustic": "speech.acoustic.builder:AcousticBuilder",
    "ctc": "speech.ctc.builder:CTCBuilder",
    "whisper": "speech.whisper.builder:WhisperBuilder",
    "bert": "encoder.pretraining.builder:BertBuilder",
    "classify": "encoder.labels.builder:ClassifyBuilder",
    "tag": "encoder.labels.builder:TagBuilder",
    "embed": "encoder.vectors.builder:EmbedBuilder",
}

PUBLISHED = {
    **dict.fromkeys(
        ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"],
        "encoder.exchange.from_transformers",
    ),
    **dict.fromkeys(["t5", "marian", "m2m_100"], "translation.exchange"),
    **dict.fromkeys(["gpt2", "llama", "qwen2", "qwen3"], "language.text_lm.from_transformers"),
    "wav2vec2": "speech.ctc.exchange",
    "whisper": "speech.whisper.exchange",
}
"""For each published architecture, the module whose `open_pretrained` makes a bundle of it."""

FIT = "fit"
"""What a run of the user's own model has in place of a task's name. It has no builder."""


def find_builder(task: object) -> "type[Builder]":
    """Import the task's builder. That is done only now, so that no task pays for another."""
    name = str(task).strip().lower()
    if name == FIT:
        raise InputError(
            "this run is of a model of your own, and a run folder never names code to import; "
            "call seqloom.fit again with that model, which goes on training or, if the run is "
            "finished, puts the final weights in the model"
        )
    if name not in TASKS:
        raise InputError(
            f"task must be one of {', '.join(TASKS)}, not {task!r}{suggestion(name, TASKS)}"
        )
    module, _, attribute = TASKS[name].partition(":")
    return getattr(import_module(f"seqloom.tasks.{module}"), attribute)
