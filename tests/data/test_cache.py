"""The cache of prepared data: damage, its limit, and what it never evicts."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_same_run, flip_a_bit

from seqloom import InputError
from seqloom.data.cache import cached, using_cache

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def room_for_two(monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE_GB", str(25_000 / 1e9))


def entry(key):
    return cached(key, lambda folder: (folder / "ids").write_bytes(bytes(10_000)))


def test_flipped_bits_in_the_cache_change_no_result(task, train, root):
    first = train(task, {"train.steps": 2})
    files = [x for x in root.glob("*/[!.]*") if x.stat().st_size and x.name != "checksums.json"]
    assert files
    for file in files:
        flip_a_bit(file)
    assert_same_run(train(task, {"train.steps": 2}), first)


def test_what_was_used_longest_ago_is_evicted(room_for_two):
    a, b = entry("a"), entry("b")
    for age, folder in enumerate([a, b]):
        os.utime(folder, (age, age))
    entry("a")
    c = entry("c")
    assert [folder.exists() for folder in (a, b, c)] == [True, False, True]


def test_what_a_running_job_has_open_is_never_evicted(room_for_two):
    with using_cache(), ThreadPoolExecutor(1) as other_job:
        mine = entry("mine")
        os.utime(mine, (0, 0))
        others = list(other_job.map(entry, "abc"))
        assert [folder.exists() for folder in (mine, *others)] == [True, False, False, True]
    entry("d")
    assert not mine.exists()


def test_the_lease_of_a_job_that_died_protects_nothing(room_for_two, root):
    old = entry("old")
    os.utime(old, (0, 0))
    (lease := root / "leases/dead.txt").write_text(f"{old.name}\n")
    entry("a"), entry("b")
    assert not old.exists()
    assert not lease.exists()


def test_what_a_killed_eviction_left_is_cleared_away(root):
    folder = entry("a")
    left = folder.rename(root / f".{folder.name}.old")
    (mine := root / ".notes.old").write_text("mine")
    entry("b")
    assert not left.exists()
    assert mine.exists()


def test_eviction_leaves_the_users_files_and_a_run_needs_no_room(train, root, monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE_GB", "0")
    (mine := root / ("0" * 32)).mkdir(parents=True)
    (mine / "notes").write_text("mine")
    assert train("bert").valid["tokens"] > 0
    assert (mine / "notes").read_text() == "mine"


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE_GB", "20GB")
    with pytest.raises(InputError, match="SEQLOOM_CACHE_GB must be a number"):
        entry("a")
