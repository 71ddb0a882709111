"""N-gram models, prefix search and alignment, each against a plain enumeration."""

import math
from collections import defaultdict
from itertools import groupby, product

import numpy as np
import pytest
from corpora import WORDS, sentences

from seqloom import InputError
from seqloom.formats.arpa import arpa_lines, read_arpa
from seqloom.search.ctc import align, align_words, best_path, prefix_search, steps_needed
from seqloom.search.ngrams import END, START, UNKNOWN, NGramModel, estimate
from seqloom.search.spelling import OpenVocabulary, Spelled, WordScorer

pytestmark = pytest.mark.quick

BLANK = 0
SPELLINGS = ["", "a", "b", " "]
ARPA = """A comment
\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-0.6\t</s>
-0.4\ta\t-0.25
-1.5 <unk>

\\2-grams:
-0.1\t<s> a
-0.2\ta </s>

\\end\\
"""


def posteriors(seed, steps, symbols=4, sharpness=2):
    logits = sharpness * np.random.default_rng(seed).standard_normal((steps, symbols))
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def paths(log_posteriors):
    """Yield every path, with what it spells and its log-probability."""
    steps, symbols = log_posteriors.shape
    for path in product(range(symbols), repeat=steps):
        spelled = tuple(symbol for symbol, _ in groupby(path) if symbol != BLANK)
        yield path, spelled, log_posteriors[range(steps), path].sum()


def scorer(weight, bonus):
    model = NGramModel(estimate([["ab", "b"], ["ab", "a", "b"], ["ba"]], 3))
    return WordScorer(OpenVocabulary(model), SPELLINGS, weight, bonus)


def score_of_words(words, symbols):
    """Score a whole text, without the search's bookkeeping."""
    total, context = 0, (START,)
    for word in "".join(SPELLINGS[symbol] for symbol in symbols).split():
        log_probability, context = words.vocabulary.score(context, word)
        total += words.weight * log_probability + words.bonus
    return total + words.weight * words.vocabulary.model.log_probability(context, END)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_probabilities_sum_to_one_in_any_context_after_a_trip_through_arpa(order):
    ngrams = estimate(map(str.split, sentences(40, seed=0)), order)
    model = NGramModel(read_arpa(arpa_lines(ngrams), "a file"))
    assert (model.order, model.vocabulary) == (order, set(WORDS))
    for sentence in [*sentences(3, seed=0), *sentences(3, seed=1), "the unheard fox"]:
        context = model.after((), START)
        for word in sentence.split():
            scores = [model.log_probability(context, x) for x in (*WORDS, END, UNKNOWN)]
            assert np.exp(scores).sum() == pytest.approx(1, abs=1e-4)
            context = model.after(context, model.known(word))


def test_an_arpa_file_backs_off():
    model = NGramModel(read_arpa(ARPA.splitlines(), "a file"))
    pairs = [(START, "a"), (START, END), ("a", "a"), ("a", UNKNOWN), (UNKNOWN, "a")]
    found = [model.log_probability((before,), word) / math.log(10) for before, word in pairs]
    assert found == pytest.approx([-0.1, -1.1, -0.65, -1.75, -0.4], abs=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\end\\", "", "not a whole ARPA file"),
        ("-0.2\ta </s>", "-0.2\ta", "line 14: expected a log-probability, a 2-gram"),
        ("-0.6", "nan", "line 8: expected"),
        ("ngram 2=2", "ngram 2=99000000", "more than 50,000,000 n-grams"),
    ],
)
def test_a_faulty_arpa_file_is_refused(old, new, message):
    with pytest.raises(InputError, match=message):
        NGramModel(read_arpa(ARPA.replace(old, new).splitlines(), "a file"))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("weights", [None, (1, 0), (0.5, 2)])
def test_a_wide_beam_finds_what_enumeration_does(seed, weights):
    log_posteriors = posteriors(seed, steps=5, sharpness=1)
    words = scorer(*weights) if weights else None
    totals = defaultdict(float)
    for _, spelled, score in paths(log_posteriors):
        totals[spelled] += math.exp(score)
    best = max(
        totals, key=lambda x: math.log(totals[x]) + (score_of_words(words, x) if words else 0)
    )
    assert prefix_search(log_posteriors, BLANK, 1000, words, least=0) == list(best)


def spiky(rows):
    """Make posteriors from the probabilities of "a" and "b", with two sure blanks after each."""
    steps = [x for a, b in rows for x in ([1e-9, a, b, 1e-9], *2 * [[1, 1e-9, 1e-9, 1e-9]])]
    return np.log(np.array(steps).clip(1e-9))


def test_the_language_model_settles_doubt_but_lets_a_clear_unknown_word_through():
    doubtful = spiky([(1, 0), (0.55, 0.45)])
    assert best_path(doubtful, BLANK) == prefix_search(doubtful, BLANK, 8) == [1, 1]
    assert prefix_search(doubtful, BLANK, 8, scorer(1, 0)) == [1, 2]
    assert prefix_search(spiky([(0, 1), (0, 1), (1, 0)]), BLANK, 8, scorer(1, 0)) == [2, 2, 1]


def test_a_known_beginning_has_a_better_prospect_than_an_unknown_one():
    words = scorer(1, 0)
    after_b = words.extend(Spelled(), 2)
    assert words.extend(after_b, 1).score > words.extend(after_b, 2).score


def test_a_long_search_does_not_underflow():
    log_posteriors = posteriors(0, steps=3000, sharpness=1)
    assert len(prefix_search(log_posteriors, BLANK, 4)) > 1000


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("symbols", [(1,), (1, 1), (2, 1, 1), (1, 2, 1, 2, 2)])
def test_alignment_is_the_likeliest_path(seed, symbols):
    log_posteriors = posteriors(seed, steps=6, symbols=3)
    _, wanted = max((x, path) for path, spelled, x in paths(log_posteriors) if spelled == symbols)
    path = np.full(6, BLANK)
    for symbol, first, end in zip(symbols, *align(log_posteriors, symbols, BLANK), strict=True):
        path[first:end] = symbol
    assert tuple(path) == wanted


def test_a_band_gives_the_same_alignment_and_always_reaches_the_end():
    log_posteriors = posteriors(0, steps=3000, sharpness=6)
    symbols = best_path(log_posteriors, BLANK)
    whole, banded = (align(log_posteriors, symbols, BLANK, cells) for cells in (10**9, 1))
    np.testing.assert_array_equal(whole, banded)

    unrelated = np.random.default_rng(1).integers(1, 4, 2000).tolist()
    assert steps_needed(unrelated) <= 3000
    firsts, ends = align(log_posteriors, unrelated, BLANK, cells=1)
    assert (firsts < ends).all()
    assert (ends[:-1] <= firsts[1:]).all()


def test_words_keep_out_of_other_speech_and_an_unknown_symbol_takes_what_is_between():
    a, b = (1, 0), (0, 1)
    steps = spiky([a, a, a, b, b, b])
    firsts, ends = align_words(steps, [1, 2], [True], BLANK, unknown=3)
    assert (firsts.tolist(), ends.tolist()) == ([6, 9], [7, 10])
    firsts, ends = align_words(spiky([a, b, b, a]), [1, 3, 1], [False] * 2, BLANK, unknown=3)
    assert (firsts.tolist(), ends.tolist()) == ([0, 3, 9], [1, 7, 10])


@pytest.mark.parametrize("space", ["\u3000", "\xa0", "\x85"])
def test_an_arpa_word_may_be_other_white_space(space):
    lines = ["\\1-grams:", f"-1\t{space}", "-2\ta", "\\2-grams:", f"-3 a {space} ", "\\end\\"]
    assert [x.words for x in read_arpa(lines, "a file")] == [(space,), ("a",), ("a", space)]
