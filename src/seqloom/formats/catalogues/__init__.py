"""A translator's files: reading pairs from TMX, XLIFF and PO, and filling in the last two."""

import os
from collections.abc import Callable, Iterator, Sequence

from seqloom.errors import InputError, first_few
from seqloom.files import PathLike
from seqloom.formats.catalogues.base import Catalogue, Unit, Variant
from seqloom.formats.catalogues.po import POFile
from seqloom.formats.catalogues.tmx import read_tmx
from seqloom.formats.catalogues.xliff import XliffFile
from seqloom.formats.kinds import CATALOGUES, Kind, kind_of
from seqloom.formats.languages import best_matches, canonical, is_language


class NoPairs(InputError):
    """A file is sound, but has no finished translation between the languages that are wanted."""


def open_catalogue(path: PathLike) -> Catalogue:
    name = os.fspath(path)
    if kind_of(name) not in CATALOGUES:
        raise InputError(f"cannot fill in {name}: only PO (.po) and XLIFF (.xlf) files can be")
    return POFile(name) if kind_of(name) == Kind.PO else XliffFile(name)


def read_pairs(
    path: str,
    source: str | None,
    target: str | None,
    on_left_out: Callable[[int], object] = lambda _: None,
) -> Iterator[tuple[int, Variant, Variant]]:
    """Yield the line and the two sides of each finished translation between those languages.

    A language that is not given is the file's own source, or its only other one. `on_left_out` is
    given the line of every other entry.
    """
    units: Iterator[Unit] = (
        read_tmx(path) if kind_of(path) == Kind.TMX else open_catalogue(path).units()
    )
    sides: dict[tuple[str, ...], tuple[int, int] | None] = {}
    for line, variants in units:
        codes = tuple(variant.language for variant in variants)
        if len(codes) > 1 and codes not in sides:
            sides[codes] = _choose_sides(codes, source, target, f"{path}, line {line}")
            targets = {canonical(own[places[1]]) for own, places in sides.items() if places}
            if not target and len(targets) > 1:
                raise _needs_choice(f"{path}, line {line}", sorted(targets), "target")
        if places := sides.get(codes):
            yield line, variants[places[0]], variants[places[1]]
        else:
            on_left_out(line)
    if not sides:
        raise NoPairs(f"{path} has no finished translations")
    if not any(sides.values()):
        present = sorted({code for codes in sides for code in codes if code})
        wanted = " ".join(f"{word} {x}" for word, x in (("from", source), ("into", target)) if x)
        raise NoPairs(f"{path} has no translations {wanted}; it has {first_few(present)}")


def _choose_sides(
    codes: Sequence[str], source: str | None, target: str | None, where: str
) -> tuple[int, int] | None:
    """Choose among a unit's languages, of which the original's is first and any may be unstated."""
    if len(codes) == 2 and not all(codes):
        return _choose_with_unstated(codes, source, target)
    places = range(len(codes))
    targets = best_matches(codes, target) if target else places
    sources = best_matches(codes, source) if source else [x for x in places if [x] != targets][:1]
    targets = [place for place in targets if [place] != sources]
    for role, found in ("source", sources), ("target", targets):
        if len(distinct := sorted({canonical(codes[place]) for place in found})) > 1:
            raise _needs_choice(where, distinct, role)
    return (sources[0], targets[0]) if sources and targets else None


def _choose_with_unstated(
    codes: Sequence[str], source: str | None, target: str | None
) -> tuple[int, int] | None:
    """An unstated language is whichever is wanted. As a target, an original must be English."""

    def fits(code: str, language: str | None) -> bool:
        return not code or not language or bool(best_matches([code], language))

    original, translated = codes
    is_reversed = bool(source and translated) and fits(translated, source)
    if not is_reversed:
        return (0, 1) if fits(original, source) and fits(translated, target) else None
    is_into_original = not target or is_language(original or "en", target)
    return (1, 0) if is_into_original and not is_language(translated, original or "en") else None


def _needs_choice(where: str, codes: Sequence[str], role: str) -> InputError:
    return InputError(f"{where}: the {role} could be {first_few(codes)}; choose with data.{role}")
