"""The bucket sampler and the planners."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from seqloom import BucketSampler, InputError
from seqloom.api.training import check
from seqloom.data.plans import evaluation_plan, training_plan
from seqloom.data.sequences import Sequences, open_writer
from seqloom.settings.data import StreamSettings

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=50)
BATCHES = st.builds(
    lambda size, method: StreamSettings(**size, **method),
    st.sampled_from([{"size": 1}, {"size": 7}, {"tokens": 5}, {"tokens": 90}]),
    st.sampled_from(
        [
            {},
            {"mixed": True},
            {"window": 1},
            {"window": 6},
            {"buckets": 4, "scheme": "linear"},
            {"buckets": [5, 20]},
        ]
    ),
)


@pytest.mark.parametrize("number", range(15))
def test_the_sampler_matches_gluonnlp(number, golden):
    case = golden["sampler"][number]
    sampler = BucketSampler(**case["input"])
    wanted = case["output"]
    shards = case["input"]["num_shards"]
    assert np.array_equal(sampler.bucket_keys, wanted["bucket_keys"])
    assert (sampler.bucket_counts, sampler.bucket_batch_sizes) == (
        wanted["bucket_counts"],
        wanted["bucket_batch_sizes"],
    )
    assert len(sampler) == wanted["len"]
    batches = [*wanted["batches"]]
    if shards and (repeated := -wanted["batch_num"] % shards):
        batches[-1] = batches[-1][repeated:] + [[]] * repeated
    assert list(sampler) == batches


def test_fewer_batches_than_shards_are_all_kept():
    assert list(BucketSampler([1, 1, 1], 1, num_buckets=1, num_shards=4)) == [[[0], [1], [2], []]]


def test_the_sampler_serves_a_data_loader_and_reshuffles_reproducibly():
    lengths = [1 + i % 9 for i in range(60)]
    loader = DataLoader(
        range(60), batch_sampler=(sampler := BucketSampler(lengths, 4, 3, shuffle=True, seed=5))
    )
    first, second = ([batch.tolist() for batch in loader] for _ in range(2))
    assert sorted(item for batch in first for item in batch) == list(range(60))
    assert set(map(frozenset, first)) != set(map(frozenset, second))
    sampler.set_epoch(1)
    assert list(sampler) == second
    assert (
        sampler.stats() == "60 samples in 17 batches\nkeys: [3, 6, 9]\nsamples: [21, 21, "
        "18]\nbatch sizes: [4, 4, 4]"
    )


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "lengths"),
        ([0, 2], {}, "at least 1"),
        ([(1, 2), 3], {}, "same number of parts"),
        ([2], {"ratio": -1}, "ratio"),
        ([2, 9], {"bucket_keys": [5]}, "sample 1.*fits no bucket"),
        ([2], {"bucket_keys": [(5, 5)]}, "as many parts"),
        ([2], {"scheme": "exp", "bucket_len_step": 1}, "not 1"),
        ([2], {"scheme": "square"}, "square"),
    ],
)
def test_the_sampler_refuses_nonsense(lengths, options, message):
    with pytest.raises(InputError, match=message):
        BucketSampler(lengths, 2, **options)


@given(LENGTHS, BATCHES, st.booleans())
def test_every_plan_covers_every_step_once_and_in_order(lengths, batch, training):
    table = np.array(lengths)[:, None]
    plan = training_plan(table, batch, 3, 1) if training else evaluation_plan(table, batch)
    done, streams = [0] * len(lengths), {}
    for rows in plan:
        assert rows[:, 2].any()
        if training and batch.tokens and not (batch.window or batch.buckets):
            assert rows[:, 2].sum() <= batch.tokens or len(rows) == 1
        for stream, (item, start, length) in enumerate(rows.tolist()):
            if length:
                assert start == done[item]
                assert streams.setdefault(item, stream) == stream
                done[item] += length
    assert done == lengths


@pytest.mark.parametrize("batch", [{"tokens": 300}, {"size": 10}, {"size": 10, "buckets": 10}])
def test_shuffling_hides_length_and_changes_each_epoch(batch):
    lengths = np.random.default_rng(0).integers(1, 51, (1000, 1))
    first, again, second = (
        list(training_plan(lengths, StreamSettings(**batch), 1, epoch)) for epoch in (0, 0, 1)
    )
    assert abs(np.corrcoef(range(len(first)), [rows[:, 2].mean() for rows in first])[0, 1]) < 0.3
    assert all(map(np.array_equal, first, again))
    assert (
        len({frozenset(rows[:, 0]) for rows in first} & {frozenset(rows[:, 0]) for rows in second})
        < len(first) / 4
    )


def test_each_mixed_batch_has_about_the_lengths_of_the_whole():
    lengths = np.random.default_rng(0).integers(1, 51, (1000, 1))
    plan = training_plan(lengths, StreamSettings(size=100, mixed=True), 1, 0)
    assert [rows[:, 2].mean() for rows in plan] == pytest.approx([lengths.mean()] * 10, rel=0.2)


@pytest.mark.parametrize("recipe", ["word-lm", "transformer"])
def test_a_token_budget_is_filled_with_little_padding(recipe, real):
    own = {"data.train": real / "ptb/ptb.train.txt", "batch.window": 0}
    pairs = {"data.train": real / "multi30k/train", "data.source": "en", "data.target": "de"}
    settings = (own if recipe == "word-lm" else pairs) | {
        "batch.tokens": 2048,
        "batch.mixed": False,
    }
    found = check(recipe, settings)["train"]
    assert found["padding_share"] < 0.05
    assert found["tokens"] / found["batches"] > 0.98 * 2048


@pytest.mark.parametrize("items", [[], [1], [0, 2]])
def test_any_choice_of_sequences_can_be_copied(items, tmp_path):
    sequences = [[5, 6], [], [7]]
    with open_writer(tmp_path / "all") as writer:
        writer.extend(sequences, end=1)
    with open_writer(tmp_path / "some") as writer:
        writer.copy(Sequences(tmp_path / "all"), np.array(items, np.int64))
    copied = Sequences(tmp_path / "some")
    assert [copied[n].tolist() for n in range(len(copied))] == [[*sequences[n], 1] for n in items]
