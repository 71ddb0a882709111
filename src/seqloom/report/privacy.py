"""Making what a run has recorded fit for a page that is shared: no paths, and no quoted data."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Any

_ABSOLUTE = re.compile(r"(?:[A-Za-z]:)?[/\\]")
_FOLDERS = r"(?<![^\s'\"=(<:])(?:[A-Za-z]:|~|\.\.?)?[/\\](?:[^\s/\\]*[/\\])*"
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:(?!\1)[^\\]|\\.)*\1""")


def by_name(setting: Any) -> Any:
    """Shorten each path in a setting's value to its last name. Stored paths are absolute."""
    if isinstance(setting, list):
        return list(map(by_name, setting))
    return PureWindowsPath(setting).name if _is_path(setting) else setting


def redacted(message: str, known: Iterable[Any]) -> str:
    """Drop a message's quotations, and the folders from its paths.

    Only the `known` paths tell where a folder with a space in its name ends.
    """
    paths = [x for value in known for x in (value if isinstance(value, list) else [value])]
    folders = {
        path[: separator.end()]
        for path in filter(_is_path, paths)
        for separator in re.finditer(r"[/\\]", path)
    }
    spaced = sorted((x for x in folders if " " in x), key=len, reverse=True)
    for folder in spaced:
        message = message.replace(folder, "/")
    return re.sub(_FOLDERS, "", _QUOTATION.sub("…", message))


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE.match(value))
