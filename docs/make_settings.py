"""Print the reference of settings, from the settings classes. `make docs` stores it."""

import json
from collections import defaultdict
from typing import Literal, get_args, get_origin

from seqloom.settings.schema import AT_INFERENCE, ON_RESUME, WHEN_FINE_TUNING, Section, Setting
from seqloom.tasks import FIT, TASKS, find_builder

HEAD = """# Settings

Generated from the settings classes by `make docs`. [Training](training.md#recipes) explains how a
default gives way to what is implied, to the recipe and to the command line.

Under *Tasks*, "recipes" is every task that has a recipe, and "all" is those and
[`fit`](tasks/your-own-model.md). *May change* says when a key may differ from what a run or a
model was stored with: when fine-tuning it (T), in a resume (R), and at inference (I)."""

OCCASIONS = {WHEN_FINE_TUNING: "T", ON_RESUME: "R", AT_INFERENCE: "I"}


def cells_of(setting: Setting) -> tuple[str, str]:
    """Return when a setting may change, and its meaning."""
    field = setting.field
    occasions = [letter for change, letter in OCCASIONS.items() if change in setting.changes]
    text = " ".join(field.description.split()).replace("|", "\\|")
    if get_origin(field.annotation) is Literal:
        text += f" Choices: {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    if setting.conditions:
        text += f" Only when {' and '.join(map(str, setting.conditions))}."
    return " ".join(occasions), text


def default_cell(defaults: dict[str, object]) -> str:
    """Give each default with the tasks that have it, and the commonest last."""
    tasks_by_value = defaultdict(list)
    for task, value in defaults.items():
        tasks_by_value["none" if value is None else f"`{json.dumps(value)}`"].append(task)
    *rarer, commonest = sorted(tasks_by_value, key=lambda value: len(tasks_by_value[value]))
    if not rarer:
        return "" if commonest == "none" else commonest
    exceptions = (f"{value} for {', '.join(tasks_by_value[value])}" for value in rarer)
    return "; ".join([*exceptions, f"otherwise {commonest}"])


def reference() -> str:
    # Reading the sections' source would slow every command, so it is asked for only here.
    Section.model_config["use_attribute_docstrings"] = True
    from seqloom.tasks.custom.settings import RECIPE, FitSettings

    schemas = {task: find_builder(task).settings_class for task in TASKS} | {FIT: FitSettings}
    sections = defaultdict(lambda: defaultdict(dict))
    for task, schema in schemas.items():
        defaults = schema.defaults | (RECIPE if task == FIT else {})
        for key, setting in schema.by_key().items():
            default = defaults.get(key, setting.field.default) if "." in key else None
            sections[key.partition(".")[0]][key, *cells_of(setting)][task] = default
    groups = {tuple(schemas): "all", tuple(TASKS): "recipes"}
    lines = [HEAD]
    for section, rows in sections.items():
        lines.append(f"\n## {section}\n")
        lines.append("| Key | Default | Tasks | May change | Meaning |")
        lines.append("| --- | --- | --- | --- | --- |")
        for (key, changes, text), defaults in sorted(rows.items()):
            named = groups.get(tuple(defaults), ", ".join(defaults))
            lines.append(f"| `{key}` | {default_cell(defaults)} | {named} | {changes} | {text} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
