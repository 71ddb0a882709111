"""What is kept of a transcript, and what becomes of recordings that have none or are too long."""

import numpy as np
import pytest
import soundfile
from corpora import RATE, tones, write_lines
from support import opened

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.tasks.speech.recognition.orthography import normalisation_for

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "text",
    [
        "'ama ʔa'a ba' ka",
        "má˥ mà˩ ma⁵⁵ ma-ta=ni t͡ʃʰaː ˈpa.ta ǃoo !xoo",
        "ta:ta @n 7a ?a ma_ka ‘ohana ʼaʼ",
        "3.5% & -4 c# c++ $1,000.50 10:30 and/or 5°c",
        "the boys' toys 'tis well-known",
        'col·legi צה"ל in- en uitvoer',
    ],
)
def test_what_spells_a_word_stays(text):
    assert normalisation_for([text])(text) == text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("“Don’t,” he said — 'WELL-known'!", "don't he said well-known"),
        ("‘It’s me’, she said. 'Go!' K'iche'.", "it's me she said go k'iche'"),
        (
            "It fell (in 1900, they say)... and--yes,no.Then",
            "it fell in 1900 they say and yes no then",
        ),
        ("-¿Qué? « Oui » ! - _très_ word(s) (NATO)", "qué oui très words nato"),
        ("İstanbul’da Işık IRMAK Straße", "istanbul'da ışık ırmak straße"),
        (
            "I think Işık is in it with Kim, in Illinois",
            "i think ışık is in it with kim in illinois",
        ),
        ("你好，世界。「再见」,好.", "你好 世界 再见 好"),
        ("यह किताब है। مرحبا،كيف؟ ሰላም፡ነው። Ինչո՞ւ։", "यह किताब है مرحبا كيف ሰላም ነው ինչու"),
        ("a [door slams] <unk> {breath} ++UM++ ((coughs)) *laughs* ♪ b", "a b"),
        ("(Applause) a (door slams) (inaudible at 1:02) (0.5) b（笑）【音乐】", "a b"),
    ],
)
def test_punctuation_and_events_go(text, wanted):
    assert normalisation_for([text])(text) == wanted


@pytest.mark.parametrize(
    ("others", "text", "wanted"),
    [
        (["say yes", "yes or no", "no no"], "say 'yes or no' boys'", "say yes or no boys'"),
        (["ama ba"], "'ama ba'", "'ama ba'"),
        (["‘ohana ka", "ka ‘ae"], "‘ama ba’", "‘ama ba'"),
        (["ta:ta ka:ma so:pa", "a?a ?e ?o"], "ta: ba? ka!", "ta: ba? ka"),
        (["at 10:30 or 11:15 or 12:00"], "he said: why?", "he said why"),
    ],
)
def test_the_corpus_settles_marks_that_may_be_letters(others, text, wanted):
    assert normalisation_for([*others, text])(text) == wanted


def corpus(folder, texts, seconds=0.3):
    for number in range(len(texts)):
        sound = np.resize(tones("abc"), round(seconds * RATE)) / (number + 1)
        soundfile.write(folder / f"{number}.wav", sound, RATE)
    rows = (f"{number}.wav\t{text}" for number, text in enumerate(texts))
    return write_lines(folder / "a.tsv", ["path\ttext", *rows])


def test_a_model_keeps_its_spelling_for_references_and_its_language_model(train, tmp_path):
    table = corpus(tmp_path, ["Işık [laughs].", "'ama!", "IRMAK"])
    run = train("ctc", {"data.train": table, "data.valid": table, "train.steps": 1})
    arpa = ["\\data\\", "ngram 1=1", "\\1-grams:", "-1\tIRMAK", "\\end\\"]
    assets = seqloom.load(
        run, overrides={"decode.lm": write_lines(tmp_path / "a.arpa", arpa)}
    )._assets
    assert assets.language_model.ngrams.vocabulary == {"ırmak"}
    bundle = opened(run)[1]
    assert bundle.assets.language_model.ngrams.vocabulary == {"ışık", "'ama", "ırmak"}
    clips = bundle.builder.read(bundle.assets, [str(corpus(tmp_path, ["IRMAK"]))]).corpus.clips
    assert clips[0].text == "ırmak"


def test_check_lists_what_is_dropped_and_counts_what_has_no_transcript(tmp_path, caplog):
    table = corpus(tmp_path, ["a, b.", "c [laughs].", "[noise]", "", "..."])
    found = check("ctc", {"data.train": table, "data.valid": table})
    for split in found["train"], found["valid"]:
        assert split["dropped"] == {".": 2, ",": 1, "[laughs]": 1, "[noise]": 1, "...": 1}
        assert (split["examples"], split["untranscribed"]) == (3, 2)
    assert "2 utterances are without a transcript (3, 4); they are left out" in caplog.text


def test_only_what_has_a_transcript_is_trained_on_or_held_out(train, tmp_path):
    table = corpus(tmp_path, [*[""] * 20, "abc", "[noise]", "cab", "bca"])
    _, bundle = opened(train("ctc", {"data.train": table, "data.valid": None, "train.steps": 1}))
    training, valid = bundle.builder.read_training(bundle.assets)
    assert (sorted([*training.items, *valid.items]), len(valid.items)) == ([20, 21, 22, 23], 1)
    assert training.encoded.targets[21] == []


def test_transcripts_that_are_all_in_brackets_name_the_setting(tmp_path):
    with pytest.raises(InputError, match=r"'\[pata\]'.*data.normalise=false"):
        check("ctc", {"data.train": corpus(tmp_path, ["[pata]", "[taka]"])})


def test_recordings_that_cannot_be_trained_on_get_the_cause(tmp_path):
    with pytest.raises(InputError, match="of 3 s, is longer than data.max_seconds=2; list.*start"):
        check("ctc", {"data.train": corpus(tmp_path, ["abc"], 3), "data.max_seconds": 2})
    with pytest.raises(InputError, match="as they are too short for their transcripts"):
        check("ctc", {"data.train": corpus(tmp_path, ["abc" * 9, "cab" * 9])})
