"""From the path of a corpus to its parts: one for each file and target language."""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path

from seqloom.data.corpora import paths_under
from seqloom.data.tables import TABLE_SUFFIXES
from seqloom.data.text import COMPRESSIONS, suffix_of
from seqloom.errors import InputError, first_few, log
from seqloom.tasks.translation.parts import (
    AlignedFiles,
    BilingualFile,
    PairPart,
    PairTable,
    find_side,
)
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.suffixes import BILINGUAL_SUFFIXES

Opener = Callable[[PairDataSettings], PairPart]


def find_parts(path: str, data: PairDataSettings, is_format_1: bool) -> list[PairPart]:
    """Open what the path names. With several target languages, a file need not have them all."""
    openers = _find_openers(path, data, is_format_1)
    by_language = [[open_for(one) for open_for in openers] for one in data.for_each_target()]
    if len(by_language) > 1:
        for own in zip(*by_language, strict=True):
            _refuse_unnamed_target(own)
    elif len(openers) == 1:
        return by_language[0]
    parts = [part for own in by_language for part in _in_target_language(own, len(by_language) > 1)]
    if not parts:
        wanted = f" in {' or '.join(data.targets)}" if data.targets else ""
        raise InputError(f"{path} has no finished translations{wanted}")
    if unused := sorted({x.name for x in by_language[0]} - {part.name for part in parts}):
        names = [Path(name).name for name in unused]
        log.info("%s: not read, having no translations of that kind: %s", path, first_few(names))
    return parts


def _find_openers(path: str, data: PairDataSettings, is_format_1: bool) -> list[Opener]:
    """Take the path for a prefix, or else for a file, or else for a folder or a pattern."""
    is_prefix = bool(data.source and find_side(path, data.source)) and suffix_of(path) != ".tsv"
    if not is_prefix and Path(path).exists() and not Path(path).is_dir():
        return [partial(PairTable, path, is_format_1=True) if is_format_1 else _opener_of(path)]
    if not is_prefix and (openers := _openers_under(path, data)):
        return openers
    if not is_prefix and suffix_of(path) in TABLE_SUFFIXES + BILINGUAL_SUFFIXES:
        return [_opener_of(path)]  # it is missing, which this says
    if not data.source or not data.target:
        raise InputError(f"set data.source and data.target, the suffixes that complete {path}")
    return [partial(AlignedFiles, path)]


def _opener_of(file: str) -> Opener:
    return partial(BilingualFile if suffix_of(file) in BILINGUAL_SUFFIXES else PairTable, file)


def _openers_under(path: str, data: PairDataSettings) -> list[Opener]:
    """Find the files of pairs in a folder, or that a pattern or its prefix matches."""
    languages = [data.source, *data.targets] if data.source and data.target else []
    files = paths_under(path)
    if languages and glob.escape(path) != path:
        files = sorted({*files, *paths_under(f"{path}.{data.source}*")})
    openers: dict[str, Opener] = {}
    others = []
    for file in filter(lambda name: Path(name).is_file(), files):
        ending = Path(file).suffix
        plain = file.removesuffix(ending) if ending.lower() in COMPRESSIONS else file
        prefix, _, suffix = plain.rpartition(".")
        is_known = suffix_of(file) in TABLE_SUFFIXES + BILINGUAL_SUFFIXES
        if suffix.lower() in map(str.lower, languages):
            openers[prefix] = partial(AlignedFiles, prefix)
        elif is_known or _pattern_names_suffix(path, file):
            openers[file] = _opener_of(file)
        else:
            others.append(Path(file).name)
    if openers and others:
        log.info("%s: not read, being neither tables nor a language's: %s", path, first_few(others))
    return list(openers.values())


def _pattern_names_suffix(pattern: str, file: str) -> bool:
    """A pattern such as `*.txt` asks for those very files, so they are tables whatever it is."""
    return not Path(pattern).is_dir() and suffix_of(pattern) == suffix_of(file) != ""


def _refuse_unnamed_target(versions: tuple[PairPart, ...]) -> None:
    """Refuse a file, given as a part for each target language, whose own cannot be told."""
    first = versions[0]
    if isinstance(first, BilingualFile):
        if "" in (getattr(version, "target_code", None) for version in versions):
            raise InputError(f"{first.name} does not say which language it translates into")
    elif not any(version.has_target() for version in versions):
        next(first.read(), None)  # if it cannot be read at all, that is the thing to say
        languages = " or ".join(str(version.data.target) for version in versions)
        raise InputError(f"{first.name} needs a header that names {languages}")


def _not_from_source(files: list[BilingualFile]) -> list[BilingualFile]:
    """Find the files whose originals are only assumed to be in the source language, and are not.

    That shows when a file beside them translates into it. English catalogues prove nothing.
    """
    assumed = [file for file in files if file.codes and not file.codes[0]]
    if not assumed or not (source := files[0].data.source):
        return []
    from seqloom.tasks.translation.languages import is_language

    if is_language(source, "en"):
        return []
    others = (file.own_target for file in files if file not in assumed)
    return assumed if any(code and is_language(code, source) for code in others) else []


def _in_target_language(parts: list[PairPart], is_one_of_several: bool) -> list[PairPart]:
    """Keep the parts that have their target language, and of its variants only one."""
    kept = [
        part
        for part in parts
        if not (is_one_of_several or isinstance(part, BilingualFile)) or part.has_target()
    ]
    misread = _not_from_source([part for part in parts if isinstance(part, BilingualFile)])
    kept = [part for part in kept if part not in misread]
    bilingual = [part for part in kept if isinstance(part, BilingualFile)]
    unstated = [x.name for x in bilingual if not x.target_code and x.own_target == ""]
    if unstated and len(bilingual) > 1:
        log.warning(
            "these do not say which language they translate into, and are all read as one: %s",
            first_few(unstated),
        )
    codes = {x: x.target_code for x in bilingual if x.target_code}
    if not codes:
        return kept
    from seqloom.tasks.translation.languages import best_matches, canonical

    found = sorted(set(codes.values()))
    wanted = parts[0].data.target
    best = [found[place] for place in best_matches(found, wanted)] if wanted else found
    if len(set(map(canonical, best))) > 1:
        raise InputError(
            f"the files beside {next(iter(codes)).name} translate into {first_few(best)}; "
            "choose with data.target"
        )
    other_variants = [part for part, code in codes.items() if code not in best]
    return [part for part in kept if part not in other_variants]
