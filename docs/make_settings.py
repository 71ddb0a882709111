"""Print the reference of settings, from the settings classes. `make docs` stores it."""

import json
from collections import defaultdict
from typing import Literal, get_args, get_origin

from seqloom.settings.schema import AT_INFERENCE, ON_RESUME, WHEN_FINE_TUNING, Setting
from seqloom.tasks import FIT, TASKS, find_builder
from seqloom.tasks.custom.settings import FitSettings

HEAD = """# Settings

Generated from the settings classes by `make docs`. A default here is what applies when a recipe
leaves the key out; `seqloom recipes NAME` shows what a recipe sets.
[Training](training.md) explains how settings combine.

Under *Tasks*, "recipes" is every task that has a recipe, and "all" is those and
[`fit`](your-own-model.md). *May change* says when a key may differ from what a run or a model was
stored with: when fine-tuning it (T), in a resume (R), and at inference (I)."""

OCCASIONS = {WHEN_FINE_TUNING: "T", ON_RESUME: "R", AT_INFERENCE: "I"}


def cells_of(setting: Setting) -> tuple[str, str, str]:
    """Return a setting's default, when it may change, and its meaning."""
    field = setting.field
    has_default = not field.is_required() and field.default is not None
    occasions = [letter for change, letter in OCCASIONS.items() if change in setting.changes]
    text = " ".join(field.description.split()).replace("|", "\\|")
    if get_origin(field.annotation) is Literal:
        text += f" Choices: {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    if setting.conditions:
        text += f" Only when {' and '.join(map(str, setting.conditions))}."
    return f"`{json.dumps(field.default)}`" if has_default else "", " ".join(occasions), text


def reference() -> str:
    schemas = {task: find_builder(task).settings_class for task in TASKS} | {FIT: FitSettings}
    sections = defaultdict(lambda: defaultdict(list))
    for task, schema in schemas.items():
        for key, setting in schema.by_key().items():
            sections[key.partition(".")[0]][key, *cells_of(setting)].append(task)
    groups = {tuple(schemas): "all", tuple(TASKS): "recipes"}
    lines = [HEAD]
    for section, rows in sections.items():
        lines.append(f"\n## {section}\n")
        lines.append("| Key | Default | Tasks | May change | Meaning |")
        lines.append("| --- | --- | --- | --- | --- |")
        for (key, default, changes, text), tasks in sorted(rows.items()):
            named = groups.get(tuple(tasks), ", ".join(tasks))
            lines.append(f"| `{key}` | {default} | {named} | {changes} | {text} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
