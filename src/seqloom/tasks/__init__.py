"""The tasks. Each has its settings, data, model, metrics and verbs; this table lists them."""

from importlib import import_module
from typing import TYPE_CHECKING

from seqloom.errors import InputError, suggestion

if TYPE_CHECKING:
    from seqloom.tasks.base import Task

TASKS = {
    "word-lm": "language.words:WordTask",
    "char-lm": "language.characters:CharacterTask",
    "transformer": "translation.transformer:TransformerTask",
    "gnmt": "translation.gnmt:GNMTTask",
    "acoustic": "speech.acoustic.builder:AcousticTask",
    "ctc": "speech.ctc.builder:CTCTask",
    "bert": "bert.task:BertTask",
}


def find_task(name: object) -> "type[Task]":
    """The task's class. It is imported only now, so that no task pays for another's libraries."""
    known = str(name).strip().lower()
    if known not in TASKS:
        raise InputError(
            f"task must be one of {', '.join(TASKS)}, not {name!r}{suggestion(known, TASKS)}"
        )
    module, _, attribute = TASKS[known].partition(":")
    return getattr(import_module(f"seqloom.tasks.{module}"), attribute)
