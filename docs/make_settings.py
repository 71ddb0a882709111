"""Print the reference of settings, from the settings classes. `make docs` stores it."""

import json
from collections import defaultdict
from typing import Literal, get_args, get_origin

from seqloom.settings import When
from seqloom.tasks import TASKS, find_task

HEAD = """# Settings

Generated from the settings classes by `make docs`. A default here is what applies when a recipe
leaves the key out; `seqloom recipes NAME` shows what a recipe sets.
[Training](training.md) explains how settings combine."""


def reference() -> str:
    sections: dict[str, dict[tuple[str, str, str], list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for task in TASKS:
        for key, field in find_task(task).settings_class.fields():
            text = " ".join(field.description.split()).replace("|", "\\|")
            if get_origin(field.annotation) is Literal:
                text += (
                    " Choices: "
                    f"{', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
                )
            if conditions := [str(mark) for mark in field.metadata if isinstance(mark, When)]:
                text += f" Only when {' and '.join(conditions)}."
            default = (
                ""
                if field.is_required() or field.default is None
                else f"`{json.dumps(field.default)}`"
            )
            sections[key.partition(".")[0]][key, default, text].append(task)
    lines = [HEAD]
    for section, rows in sections.items():
        lines.append(
            f"\n## {section}\n\n| Key | Default | Tasks | Meaning |\n| --- | --- | --- | --- |"
        )
        for (key, default, text), tasks in sorted(rows.items()):
            lines.append(
                f"| `{key}` | {default} | "
                f"{'all' if len(tasks) == len(TASKS) else ', '.join(tasks)} | {text} |"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
