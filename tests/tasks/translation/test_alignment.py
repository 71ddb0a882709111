"""The statistical aligner, and the attention that it guides."""

import numpy as np
import pytest
from corpora import sentences, write_lines
from support import events, opened

from seqloom.tasks.translation.corpus.lexicon import Lexicon, Sentences

END = 0


def as_sentences(*sides):
    return [Sentences.of(side, END) for side in sides]


@pytest.fixture(scope="module")
def lexicon():
    """Of a language that adds 20 to each token, and says them backwards."""
    chance = np.random.default_rng(0)
    sources = [chance.permutation(19)[: chance.integers(1, 7)] + 1 for _ in range(300)]
    return Lexicon.learn(*as_sentences(sources, [x[::-1] + 20 for x in sources]), 50)


def test_translations_are_found_whatever_their_order(lexicon):
    assert lexicon.translations(2, 0.4) == {END: END} | {x: x + 20 for x in range(1, 20)}


def test_a_pair_is_aligned_alike_in_any_batch_and_unknown_copies_too(lexicon):
    sources, targets = [[3, 45, 7], [1, 2, 3, 4, 5]], [[45, 27, 23], [21]]
    both = lexicon.align(*as_sentences(sources, targets))
    (alone,) = lexicon.align(*as_sentences(sources[:1], targets[:1]))
    assert alone.argmax(1).tolist() == [1, 2, 0, 3]
    assert (alone.max(1) > 0.8).all()
    assert (both.sum(2) < 1.0001).all()
    np.testing.assert_array_equal(both[0], np.pad(alone, ((0, 0), (0, 2))))
    assert not both[1, 2:].any()


def test_a_repeated_token_is_linked_where_its_neighbours_are(lexicon):
    (links,) = lexicon.align(*as_sentences([[5, 1, 2, 3, 5, 9]], [[25, 29, 21, 22, 23]]))
    assert links[0, 4] > links[0, 0] / 2
    (links,) = lexicon.align(*as_sentences([[5, 1, 2, 3, 5, 9]], [[25, 21, 22, 23, 29]]))
    assert links[0, 4] < links[0, 0] / 20


@pytest.mark.parametrize("task", ["transformer", "gnmt"])
def test_guided_attention_learns_sooner_and_only_training_has_its_loss(task, train, tmp_path):
    lines = sentences(200, 3)
    write_lines(tmp_path / "c.en", lines)
    write_lines(tmp_path / "c.xx", map(str.upper, lines))
    changes = {"data.train": tmp_path / "c", "train.steps": 60, "batch.size": 20, "vocab.size": 200}
    changes |= {"decode.valid_beam": 0, "decode.alpha": 1, "model.width": 32}
    plain, guided = (train(task, changes | {"train.guided_alignment": x}) for x in (0, 1))
    first, *_, last = (x["alignment_loss"] for x in events(guided, "train") if x["epoch"] <= 2)
    assert last < 0.85 * first
    assert guided.valid["loss"] < plain.valid["loss"]
    assert "alignment_loss" not in guided.valid | events(plain, "train")[0]
    assert opened(guided)[1].model.state_dict().keys() == opened(plain)[1].model.state_dict().keys()


def test_gnmt_learns_to_copy_sooner_with_its_shortcut(train, tmp_path):
    for language in "en", "xx":
        write_lines(tmp_path / f"c.{language}", sentences(200, 3))
    changes = {
        "data.train": tmp_path / "c",
        "data.valid": None,
        "train.steps": 40,
        "batch.size": 20,
    }
    changes |= {"vocab.size": 200, "decode.valid_beam": 0, "decode.alpha": 1, "model.width": 32}
    without, with_it = (train("gnmt", changes | {"model.shortcut": x}) for x in (False, True))
    assert with_it.valid["loss"] < 0.9 * without.valid["loss"]


def test_the_guide_stops_after_its_epochs(train):
    changes = {"train.steps": None, "train.epochs": 3, "decode.valid_beam": 0, "decode.alpha": 1}
    updates = events(train("transformer", changes | {"train.guided_epochs": 2}), "train")
    each_epoch = len(updates) // 3
    is_guided = ["alignment_loss" in event for event in updates]
    assert is_guided == [True] * 2 * each_epoch + [False] * each_epoch
