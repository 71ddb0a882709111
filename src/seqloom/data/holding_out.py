"""Choosing validation examples among the training data, the same way for every seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from seqloom.data.corpora import BLANK, ExampleIndex, digest_of_numbers, key_of
from seqloom.data.layout import Indices, Ints
from seqloom.data.records import Record
from seqloom.errors import InputError, log

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]

_SHARE = 0.05
_LARGEST_SHARE = 1 / 3


@dataclass(frozen=True)
class Split:
    """The numbers of the examples on each side, in ascending order."""

    training: Indices
    held_out: Indices


@dataclass(frozen=True)
class HoldingOut:
    """How a task holds examples out."""

    unit: str
    """What messages call its examples."""
    most: int
    runs: int = 0
    """Where context matters, they lie in this many evenly spaced runs, and are not scattered."""


@dataclass(frozen=True)
class HeldOut(Record):
    """What a run held out. It is found again even if a corrected reader gives other examples."""

    file_name = "held-out.json"

    reading: str
    """A digest of all the examples. While it holds, their numbers mean what they did."""
    items: list[Int64]
    left_out: list[Int64]
    """The numbers of all that is not trained on, which copies of those items are among."""
    keys: list[Int64]
    places: list[Int64]
    """A key for each one's file name and line."""

    @classmethod
    def of(cls, split: Split, examples: ExampleIndex) -> Self:
        items = split.held_out.tolist()
        return cls(
            digest_of_numbers(examples.keys),
            items,
            np.setdiff1d(examples.items, split.training).tolist(),
            examples.keys[items].tolist(),
            [_place_of(item, examples) for item in items],
        )

    def split(self, examples: ExampleIndex) -> Split:
        """Find each example by its number, or else by its content, or else by its place."""
        numbers, keys = examples.items, examples.keys
        if digest_of_numbers(keys) == self.reading:
            return Split(np.setdiff1d(numbers, self.left_out), np.intersect1d(numbers, self.items))
        found, _, items = np.intersect1d(np.setdiff1d(self.keys, BLANK), keys, return_indices=True)
        if lost := set(compress(self.places, ~np.isin(self.keys, [*found, BLANK]))):
            items = np.append(
                items, np.flatnonzero([_place_of(x, examples) in lost for x in numbers])
            )
        items = np.unique(items[keys[items] != BLANK])
        if not len(items):
            raise InputError("the examples that this run held out are no longer among its data")
        return Split(np.flatnonzero(~np.isin(examples.inputs, examples.inputs[items])), items)


def hold_out(examples: ExampleIndex, rule: HoldingOut, strata: Ints | None = None) -> Split:
    """Hold out examples that then have no copy in training, from each corpus its share.

    With `strata`, which number the examples by their kind, each kind gives its share too.

    An example that has more copies than most do, such as a speaker's name in a play, is too
    important to lose, and stays in training. A blank one goes where the one before it goes.
    """
    keys = examples.inputs
    worded = np.flatnonzero(keys != BLANK)
    _, firsts, copies = np.unique(keys[worded], return_index=True, return_counts=True)
    if len(worded) < 2:
        raise InputError(
            f"there are too few different {rule.unit} to hold some out; add more, or "
            "validation data"
        )
    if len(firsts) == 1:  # all are copies, which the finding `overlap` will say
        held_out = worded[choose_by_position(len(worded), rule)]
        _announce(len(held_out), len(worded), rule.unit, copies=0)
        return Split(np.delete(np.arange(len(keys)), held_out), held_out)
    candidates = worded[np.sort(firsts[copies <= np.median(copies)])]
    size = min(_size(len(firsts), rule.most), len(candidates))
    groups = examples.corpora if strata is None else examples.corpora * (strata.max() + 1) + strata
    chosen = candidates[_choose_by_group(groups[candidates], size, rule.runs)]

    is_held_out = np.zeros(len(keys), dtype=bool)
    is_held_out[chosen] = True
    leaves_training = np.isin(keys, keys[chosen])
    last_worded = np.maximum.accumulate(np.where(keys != BLANK, np.arange(len(keys)), 0))
    _announce(size, len(worded), rule.unit, copies=int(leaves_training.sum()) - size)
    return Split(
        training=np.flatnonzero(~leaves_training[last_worded]),
        held_out=np.flatnonzero(is_held_out[last_worded]),
    )


def hold_out_speakers(examples: ExampleIndex, speakers: Sequence[str], rule: HoldingOut) -> Split:
    """Hold out whole speakers, from each corpus until it has given its share.

    No corpus gives more than a third. Where the speakers with less than that cannot make up half
    the share, and where a speaker is not known, an utterance stands for itself.
    """
    size = _size(len(speakers), rule.most)
    is_held_out = np.zeros(len(speakers), dtype=bool)
    names = np.array(speakers)
    chosen_speakers = 0
    for corpus in np.unique(examples.corpora):
        own = np.flatnonzero(examples.corpora == corpus)
        room = _LARGEST_SHARE * len(own)
        _, groups, counts = np.unique(names[own], return_inverse=True, return_counts=True)
        share = size * len(own) / len(speakers)
        is_named = (names[own] != "") & (counts[counts <= room].sum() >= share / 2)
        groups = np.where(is_named, groups, len(counts) + np.arange(len(own)))
        sizes = np.bincount(groups)
        taken = 0
        for group in np.random.default_rng(0).permutation(np.flatnonzero(sizes)).tolist():
            if taken < share and taken + sizes[group] <= room:
                is_held_out[own[groups == group]] = True
                taken += sizes[group]
                chosen_speakers += group < len(counts)
    if not chosen_speakers:
        return hold_out(examples, rule)
    leaves_training = np.isin(examples.keys, examples.keys[is_held_out])
    unit = f"utterances, with all those of {chosen_speakers:,} of the speakers,"
    size = int(is_held_out.sum())
    _announce(size, len(speakers), unit, copies=int(leaves_training.sum()) - size)
    return Split(np.flatnonzero(~leaves_training), np.flatnonzero(is_held_out))


def choose_by_position(count: int, rule: HoldingOut) -> Indices:
    """Choose the share of that many examples, whatever is in them."""
    return _choose(count, _size(count, rule.most), rule.runs)


def _place_of(item: int, examples: ExampleIndex) -> int:
    """The folders are left out of it, since data may be moved."""
    return key_of(os.fsencode(Path(examples.name(item)).name))


def _size(count: int, most: int) -> int:
    return min(max(round(count * _SHARE), 1), most)


def _choose_by_group(groups: Ints, size: int, runs: int) -> Indices:
    """Choose in proportion to the groups' sizes, rounding up where the remainders are largest."""
    counts = np.bincount(groups)
    quotas, remainders = np.divmod(counts * size, len(groups))
    quotas[np.argsort(-remainders, kind="stable")[: size - quotas.sum()]] += 1
    chosen = [
        np.flatnonzero(groups == group)[_choose(counts[group], quota, runs)]
        for group, quota in enumerate(quotas.tolist())
        if quota
    ]
    return np.concatenate(chosen)


def _choose(count: int, size: int, runs: int) -> Indices:
    """Scatter them at random or, where context matters, lay them in evenly spaced `runs`."""
    if not runs:
        return np.sort(np.random.default_rng(0).permutation(count)[-size:])
    runs = min(runs, size)
    sections = np.arange(size) * runs // size + 1
    return np.arange(size) + (count - size) * sections // runs  # each run ends its section


def _announce(size: int, count: int, unit: str, copies: int) -> None:
    note = f"no validation data: {size:,} of the {count:,} {unit} are held out for validation"
    log.info(note + (f", and {copies:,} copies of them are left out of training" if copies else ""))
