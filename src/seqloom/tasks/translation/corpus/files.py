"""The files that pairs are read from, and finding them from the path of a corpus."""

import glob
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqloom.errors import InputError, first_few, log
from seqloom.files import digest
from seqloom.formats.folders import paths_under
from seqloom.formats.kinds import BILINGUAL, CATALOGUES, TABLES, Kind, kind_of
from seqloom.formats.messages.accelerators import Accelerators
from seqloom.formats.messages.message import Finished
from seqloom.formats.tables import read_table
from seqloom.formats.text import COMPRESSIONS, normalise_text, read_lines, suffix_of
from seqloom.tasks.translation.settings import PairDataSettings

if TYPE_CHECKING:
    from seqloom.formats.tables.pairs import PairColumns

Pair = tuple[str, str]


class PairTable:
    """A table with the two sides among its columns."""

    def __init__(self, path: str, data: PairDataSettings) -> None:
        self.name = path
        self.data = data
        self.sources = {path: digest(path)}
        rules = [data.encoding, data.source, data.target, data.columns]
        self.origin = ["table", self.sources[path], suffix_of(path), rules]

    def read(self) -> Iterator[tuple[int, Pair]]:
        for row in read_table(self.name, self.data.encoding, self._columns(), self.data.columns):
            yield row.line, (row.cells[0], row.cells[1])

    def has_target(self) -> bool:
        """Tell whether its header names the target language."""
        return self._read_header().found_target_language

    def stated_languages(self) -> tuple[str, str]:
        """Return the codes of the languages that its header names, where the settings name none."""
        if self.data.source and self.data.target:
            return "", ""
        from seqloom.formats.languages import code_of

        source, target = map(code_of, self._read_header().found_names or ("", ""))
        return source, target

    def _read_header(self) -> "PairColumns":
        columns = self._columns()
        with suppress(InputError):  # it is raised again if the table is read
            next(read_table(self.name, self.data.encoding, columns, self.data.columns), None)
        return columns

    def _columns(self) -> "PairColumns":
        from seqloom.formats.tables.pairs import PairColumns  # it loads Babel's tables

        return PairColumns(self.data.source, self.data.target)


class BilingualFile:
    """A TMX, XLIFF or PO file, without the entries that are not yet translated or not trusted."""

    def __init__(self, path: str, data: PairDataSettings) -> None:
        self.name = path
        self.data = data
        self.sources = {path: digest(path)}
        place = Path(path).absolute().parts[-3:]  # its suffix, and folders that may name a language
        self.origin = ["bilingual", self.sources[path], place, data.source, data.target]
        self._drops_accelerators = "accelerators" in data.protect and kind_of(path) in CATALOGUES
        self.origin += ["without accelerators"] * self._drops_accelerators
        self.left_out: list[int] = []
        """Once it has been read, the lines of the entries that gave no pair."""

    def read(self) -> Iterator[tuple[int, Pair]]:
        from seqloom.formats.catalogues import read_pairs  # only these need its libraries

        self.left_out = []
        languages = self.data.source, self.data.target
        found = read_pairs(self.name, *languages, self.left_out.append)
        pairs = ((line, (source.text, target.text)) for line, source, target in found)
        if not self._drops_accelerators:
            return pairs
        held = list(pairs)
        accelerators = Accelerators.among(source for _, (source, _) in held)
        return ((line, accelerators.without(*pair)) for line, pair in held)

    def finished(self) -> list[Finished]:
        """Return a catalogue's entries with their contexts, if it is read in its own direction."""
        from seqloom.formats.catalogues import open_catalogue

        is_forward = self.target_code is not None and self.target_code == self.own_target
        return list(open_catalogue(self.name).finished()) if is_forward else []

    def has_target(self) -> bool:
        return self.target_code is not None

    def stated_languages(self) -> tuple[str, str]:
        return self.codes or ("", "")

    @property
    def target_code(self) -> str | None:
        return self.codes[1] if self.codes else None

    @cached_property
    def codes(self) -> tuple[str, str] | None:
        """The file's codes for its first pair, which may be empty, or None if it has no pair."""
        from seqloom.formats.catalogues import NoPairs, read_pairs

        with suppress(NoPairs):
            for _, source, target in read_pairs(self.name, self.data.source, self.data.target):
                return source.language, target.language
        return None

    @cached_property
    def own_target(self) -> str | None:
        """The language that a catalogue says it translates into, whichever way it is read."""
        from seqloom.formats.catalogues import open_catalogue

        return None if kind_of(self.name) == Kind.TMX else open_catalogue(self.name).target_language


class KeyedFiles(BilingualFile):
    """A file of keys and values, such as `de.json`, with its original beside it."""

    def __init__(self, original: str, path: str, data: PairDataSettings) -> None:
        from seqloom.formats.languages import best_matches
        from seqloom.formats.translatable.counterparts import language_in

        super().__init__(path, data)
        self.original = original
        self.sources[original] = digest(original)
        self.origin += [self.sources[original], data.encoding]
        source, target = (getattr(language_in(file), "language", "") for file in (original, path))
        self.own_target = target
        is_wanted = not data.target or best_matches([target], data.target)
        self.codes = (source or data.source or "en", target) if is_wanted else None

    def read(self) -> Iterator[tuple[int, Pair]]:
        if not self.codes:
            raise InputError(f"{self.name} is in {self.own_target}, and not in {self.data.target}")
        entries = self._entries()
        self.left_out = [line for line, entry in entries if not entry]
        for line, entry in entries:
            if entry:
                yield line, (normalise_text(entry.message.text), normalise_text(entry.translation))

    def finished(self) -> list[Finished]:
        return [entry for _, entry in self._entries() if entry and self.codes]

    def _entries(self) -> list[tuple[int, Finished | None]]:
        from seqloom.formats.translatable.counterparts import read_keyed

        return list(read_keyed(self.original, self.name, self.data.encoding))


class AlignedFiles:
    """The two files that a prefix and the languages name, which match line for line."""

    def __init__(self, prefix: str, data: PairDataSettings) -> None:
        self.prefix = prefix
        self.data = data
        self.files = [find_side(prefix, x) or f"{prefix}.{x}" for x in (data.source, data.target)]
        self.name = self.files[0]

    @cached_property
    def sources(self) -> dict[str, str]:
        return {file: digest(file) for file in self.files}

    @cached_property
    def origin(self) -> Any:
        return ["aligned", [self.sources[file] for file in self.files], self.data.encoding]

    def has_target(self) -> bool:
        return Path(self.files[1]).is_file()

    def stated_languages(self) -> tuple[str, str]:
        return "", ""

    def read(self) -> Iterator[tuple[int, Pair]]:
        return enumerate(self._read_in_step(*self.files), 1)

    def further_references(self) -> list[Iterator[str]]:
        """Read the files PREFIX.TARGET.1, .2 and so on."""
        references: list[Iterator[str]] = []
        while file := find_side(self.prefix, f"{self.data.target}.{len(references) + 1}"):
            references.append(line for _, line in self._read_in_step(self.files[0], file))
        return references

    def _read_in_step(self, first: str, second: str) -> Iterator[Pair]:
        """Read two files line for line.

        Blank lines after the end of the other file are an editor's doing, and are ignored.
        """
        paired = 0
        unpaired = [0, 0]
        is_uneven = False
        encoding = self.data.encoding
        for left, right in zip_longest(read_lines(first, encoding), read_lines(second, encoding)):
            if left is not None and right is not None:
                paired += 1
                yield left, right
            else:
                unpaired[0 if right is None else 1] += 1
                is_uneven |= bool((left or right or "").strip())
        if is_uneven:
            raise InputError(
                f"{first} has {paired + unpaired[0]} lines but {second} has "
                f"{paired + unpaired[1]}; they must match line for line"
            )


PairPart = PairTable | BilingualFile | AlignedFiles
Opener = Callable[[PairDataSettings], PairPart]


def find_side(prefix: str, suffix: str | None) -> str | None:
    """Find the file with that suffix, compressed or not, and in either letter case."""
    for compression in "", *COMPRESSIONS:
        ending = f".{suffix}{compression}"
        for name in prefix + ending, prefix + ending.lower(), prefix + ending.upper():
            if Path(name).is_file():
                return name
    return None


def find_parts(path: str, data: PairDataSettings) -> list[PairPart]:
    """Open what the path names. With several target languages, a file need not have them all."""
    openers = _find_openers(path, data)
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


def _find_openers(path: str, data: PairDataSettings) -> list[Opener]:
    """Take the path for a prefix, or else for a file, or else for a folder or a pattern."""
    is_prefix = bool(data.source and find_side(path, data.source)) and suffix_of(path) != ".tsv"
    if not is_prefix and Path(path).exists() and not Path(path).is_dir():
        keyed = keyed_files(path, data)
        return [partial(KeyedFiles, *keyed) if keyed else _opener_of(path)]
    if not is_prefix and (openers := _openers_under(path, data)):
        return openers
    if not is_prefix and kind_of(path) in TABLES + BILINGUAL:
        return [_opener_of(path)]  # it is missing, which this says
    if not data.source or not data.target:
        raise InputError(f"set data.source and data.target, the suffixes that complete {path}")
    return [partial(AlignedFiles, path)]


def keyed_files(file: str, data: PairDataSettings) -> tuple[str, str] | None:
    """Return the original and the translation, if the file is one of such a pair."""
    if kind_of(file) not in (Kind.JSON, Kind.XML):
        return None
    from seqloom.formats.translatable.counterparts import counterparts

    return counterparts(file, data.source or "en", data.target)


def _opener_of(file: str) -> Opener:
    return partial(BilingualFile if kind_of(file) in BILINGUAL else PairTable, file)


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
        is_known = kind_of(file) in TABLES + BILINGUAL
        if suffix.lower() in map(str.lower, languages):
            openers[prefix] = partial(AlignedFiles, prefix)
        elif keyed := keyed_files(file, data):
            openers[str(Path(keyed[1]).absolute())] = partial(KeyedFiles, *keyed)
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
    from seqloom.formats.languages import is_language

    if is_language(source, "en"):
        return []
    others = (file.own_target for file in files if file not in assumed)
    return assumed if any(code and is_language(code, source) for code in others) else []


def _in_target_language(parts: list[PairPart], is_one_of_several: bool) -> list[PairPart]:
    """Keep the parts that have their target language, and of its variants only one."""
    files = [part for part in parts if isinstance(part, BilingualFile)]
    unusable = {part for part in (parts if is_one_of_several else files) if not part.has_target()}
    unusable.update(_not_from_source(files))
    kept = [part for part in parts if part not in unusable]
    bilingual = [file for file in files if file not in unusable]
    unstated = [x.name for x in bilingual if not x.target_code and x.own_target == ""]
    if unstated and len(bilingual) > 1:
        log.warning(
            "these do not say which language they translate into, and are all read as one: %s",
            first_few(unstated),
        )
    codes = {x: x.target_code for x in bilingual if x.target_code}
    if not codes:
        return kept
    from seqloom.formats.languages import best_matches, canonical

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
