"""Model folders, exports and reports hold no sentence of the data, and no path of the machine."""

import base64
import html
import math
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import soundfile
from corpora import RATE, TINY, sentences, tiny, tones, write_lines
from hypothesis import given
from hypothesis import strategies as st
from own_models import fit_named
from published_language import publish_language_model, records, write_records
from stored_runs import FIXTURES
from support import needs_posix, opened

import seqloom
from seqloom.data.cache import cached
from seqloom.data.tokenizers import KINDS
from seqloom.report.privacy import redacted
from seqloom.search.ngrams import END, START, UNKNOWN, NGramModel, estimate, shared_ngrams
from seqloom.tasks import find_builder
from seqloom.tasks.encoder.settings import WordPieceSettings
from seqloom.tasks.encoder.vocabulary import make_tokenizer

RARE = "zelda yodels with quokkas"
FOLDER = "Private Clinic"
ARPA = "language-model.arpa"


def as_words(content):
    """All the letters of a file, and of the drawings in it, with one space between the words."""
    drawings = map(base64.b64decode, re.findall(rb"base64,([^\"]+)", content))
    drawn = [b" ".join(re.findall(rb"<text[^>]*>([^<]*)", drawing)) for drawing in drawings]
    text = html.unescape(b" ".join([content, *drawn]).decode(errors="ignore"))
    return " ".join(re.findall(r"[a-z]+", text.lower()))


def assert_fit_to_share(paths, *secrets):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    for file in files:
        content = file.read_bytes()
        words = as_words(content)
        for run in *map(" ".join, pairwise(RARE.split())), "private clinic":
            assert run not in words, file
        assert not any(str(secret).encode() in content for secret in secrets), file


@pytest.fixture
def private(data, tmp_path):
    """The corpora, with a rare sentence at the start of each."""
    folder = shutil.copytree(data, tmp_path / FOLDER / "data")
    soundfile.write(folder / "rare.wav", tones("abc" * 9), RATE)
    planted = {
        ".txt": f"{RARE} .",
        ".en": RARE,
        ".xx": RARE.upper(),
        ".tsv": f"rare.wav\t{RARE}",
        "-labels.tsv": f"{RARE}\tlong",
        "-pairs.tsv": f"{RARE}\t{RARE}\t1",
        ".conll": "".join(f"{word}\tO\n" for word in RARE.split()),
    }
    for ending, line in planted.items():
        for path in folder / f"train{ending}", folder / f"valid{ending}":
            path.write_text(f"{line}\n{path.read_text()}")
    return folder


@pytest.mark.parametrize(
    ("task", "changes"), [*((task, {}) for task in TINY), ("transformer", {"vocab.kind": "words"})]
)
@pytest.mark.slow
def test_nothing_that_is_shared_has_a_sentence_or_a_path(task, changes, private, tmp_path, cli):
    changes = changes | {"train.report": True, "train.steps": 2}
    first = seqloom.train(task, private.parent / "a/run", tiny(task, private, changes)).path
    tuning = tiny(task, private, changes | {"train.init_from": first})
    second = seqloom.train(task, private.parent / "b/run", tuning).path
    (shared := tmp_path / "shared").mkdir()
    cli("report", first, second, "--out", shared / "both.html")
    cli("average", second, "--last", 1, "--out", shared / "average")
    from_nothing = {"ctc": ["onnx"], "text-lm": ["transformers"]}
    for runtime in from_nothing.get(task, find_builder(task).exports):
        cli("export", first, "--to", runtime, "--out", shared / runtime)
    own = [run / name for run in (first, second) for name in ("model", "report.html")]
    assert_fit_to_share([shared, *own], tmp_path, Path(seqloom.__file__).parent)

    page = (first / "examples.html").read_text()
    assert "This page quotes the data" in page
    if task in ("transformer", "gnmt", "ctc", "whisper", "classify", "tag", "embed"):
        assert RARE in as_words(page.encode())


def test_nor_has_a_published_language_model_that_was_tuned_on_chats(tmp_path, cli):
    start = publish_language_model(tmp_path / FOLDER / "start", "llama")
    chats = [{"prompt": RARE, "completion": RARE}, *records(8, 0)]
    file = write_records(tmp_path / FOLDER / "chats.jsonl", chats)
    given = {"data.train": file, "data.valid": file, "train.init_from": start, "train.steps": 2}
    run = seqloom.train("text-lm", tmp_path / FOLDER / "run", given | {"train.tune": "lora"}).path
    for runtime in find_builder("text-lm").exports:
        cli("export", run, "--to", runtime, "--out", tmp_path / "shared" / runtime)
    assert_fit_to_share([tmp_path / "shared", run / "model", run / "report.html"], tmp_path)


def test_a_model_of_ones_own_has_no_path_either(tmp_path):
    first, second = tmp_path / FOLDER / "first", tmp_path / FOLDER / "second"
    fit_named(first, {"train.steps": 2}, {})
    fit_named(second, {"train.steps": 2, "train.init_from": first, "train.report": True}, {})
    assert_fit_to_share([second / "model", second / "report.html"], tmp_path)


@pytest.mark.parametrize(
    ("task", "rows", "kind"),
    [
        ("word-lm", [f"{RARE}\t{n}" for n in range(9)], "not-prose"),
        ("classify", [f"{n}\t{RARE}" for n in range(3)] + ["a\tlong"] * 4, "unseen-labels"),
    ],
)
def test_a_finding_gives_the_line_and_not_its_text(task, rows, kind, train, tmp_path):
    (tmp_path / FOLDER).mkdir()
    table = write_lines(tmp_path / FOLDER / "it's.tsv", rows)
    run = train(task, {"data.valid": table, "train.report": True}).path
    assert_fit_to_share([run / "report.html"], tmp_path)
    assert re.search(rf"{kind}:.* it&#39;s.tsv.* line 1", (run / "report.html").read_text())
    assert RARE in (run / "examples.html").read_text()


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        (r"in C:\My Files\a b.txt, line 2: 'it\'s' and/or", "in a b.txt, line 2: … and/or"),
        ("sox /home/ann/a.wav -t wav - |, utterance 1", "sox a.wav -t wav - |, utterance 1"),
        ("""the text's label "ann's" (~/x/y.tsv)""", "the text's label … (y.tsv)"),
    ],
)
def test_a_message_loses_its_folders_and_quotations(message, wanted):
    assert redacted(message, [[r"C:\My Files\a b.txt"], 3]) == wanted


@given(st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=6), min_size=1, max_size=9))
def test_a_pruned_model_has_only_shared_runs_and_still_sums_to_one(texts):
    ngrams = estimate(texts, 3, shared_ngrams(texts, 3))
    for ngram in ngrams:
        words = "".join(word for word in ngram.words if word not in (START, END))
        if len(words) > 1 and UNKNOWN not in words:
            assert sum(words in text for text in set(map("".join, texts))) > 1
    model = NGramModel(ngrams)
    for context in (START,), (START, "a"), ("a", "b"), ("d", "d"):
        words = *model.vocabulary, END, UNKNOWN
        total = sum(math.exp(model.log_probability(context, word)) for word in words)
        assert total == pytest.approx(1, abs=1e-4)


def test_the_full_language_model_is_rebuilt_at_use_and_never_stored(private, tmp_path, cli):
    text = write_lines(private / "text.txt", [RARE, *sentences(20, 0)])
    run = seqloom.train("ctc", tmp_path / "run", tiny("ctc", private, {"decode.lm": text}))
    run = seqloom.resume(run, {"train.steps": 8}).path
    cli("export", run, f"decode.lm={text}", "--to", "onnx", "--out", tmp_path / "export")
    assert (tmp_path / "export" / ARPA).exists()
    assert_fit_to_share([run / "model", tmp_path / "export"], tmp_path)
    for source in text, private / "train.tsv":
        _, bundle = opened(run, {"decode.lm": source})
        assert "zelda yodels with" in bundle.assets.language_model.path.read_text()


def test_a_stored_language_model_stays_but_is_not_passed_on(tmp_path, monkeypatch, cli):
    for folder in "data", "ctc":
        shutil.copytree(FIXTURES / "format-2" / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    stored = Path("ctc/model", ARPA).read_bytes()
    assert opened("ctc")[1].assets.language_model.path.read_bytes() == stored
    assert "is left out" in cli("export", "ctc/model", "--to", "onnx", "--out", "export").err
    cli("average", "ctc", "--last", 1, "--out", "average")
    assert not Path("export", ARPA).exists()
    assert not Path("average", ARPA).exists()
    cli("export", "ctc/model", "decode.lm=data/train.tsv", "--to", "onnx", "--out", "again")
    seqloom.resume("ctc", {"train.steps": 4})
    for folder in "again", "ctc/model":
        assert Path(folder, ARPA).read_text().startswith("# Pruned")


@pytest.mark.parametrize("kind", ["characters", "subwords", "byte pairs", "wordpieces"])
def test_a_vocabulary_spells_out_no_sentence_of_a_script_without_spaces(kind):
    common, rare = "ありがとう", ["わたしはやまだです", "張偉患肺炎"]
    lines = [common] * 9 + rare
    if kind == "wordpieces":
        tokenizer = make_tokenizer(WordPieceSettings(keep_marks=True), lines, lambda: lines)
    else:
        tokenizer = KINDS[kind].learn(lines, 500)
    entries = [tokenizer.decode([index]) for index in range(len(tokenizer))]
    assert not any(sentence[:5] in "".join(entries) for sentence in rare)
    assert kind == "characters" or common in entries


@needs_posix
@pytest.mark.parametrize("beside", ["", "notes.txt"])
def test_the_cache_is_its_owners_alone(beside, tmp_path, monkeypatch):
    def is_open_to_others(path):
        return all(x.stat().st_mode & 0o055 for x in (path, path.parent))

    monkeypatch.setenv("SEQLOOM_CACHE", str(root := tmp_path / "cache"))
    earlier = cached("earlier", lambda folder: None)
    assert root.stat().st_mode & 0o077 == 0
    for folder in root, earlier:
        folder.chmod(0o755)
    (root / beside).touch()
    assert not is_open_to_others(cached("later", lambda folder: None))
    assert not is_open_to_others(earlier)
    assert bool(root.stat().st_mode & 0o077) == bool(beside), (
        "a folder of the user's stays as it is"
    )
