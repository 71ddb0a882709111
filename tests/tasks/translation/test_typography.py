"""No-break spaces, tags around a whole line, and what reaches a terminal."""

import os
import runpy
import subprocess
from contextlib import suppress

import pytest
from corpora import write_lines
from support import SEQLOOM, needs_posix, opened

import seqloom

PAIRS = [(f"size {n}%: ok", f"Maß {n}\u00a0%\u202f: gut") for n in range(1, 10)]


@pytest.fixture
def corpus(tmp_path):
    path = write_lines(tmp_path / "c.tsv", ["en\txx", *map("\t".join, PAIRS)])
    return {"data.train": path, "data.valid": path}


@pytest.mark.parametrize("changes", [{}, {"data.protect": "none", "decode.split": False}])
def test_a_model_writes_the_spaces_of_its_corpus(changes, corpus, train, tmp_path, cli):
    run = train("transformer", corpus | changes | {"train.steps": 150, "model.dropout": 0})
    lines = ["size 3%: ok", "size\u00a03%: ok"]
    first, second = seqloom.load(run).translate(lines, beam=1)
    assert (first[:4], first[5:], second) == ("Maß ", "\u00a0%\u202f: gut", first)
    cli("export", run.path, "--to", "ctranslate2", "--out", tmp_path / "out")
    script = runpy.run_path(str(tmp_path / "out/translate.py"))
    assert script["Translator"]().translate(lines) == [first, first]


def test_a_model_that_never_saw_them_reads_plain_spaces_until_it_is_tuned(trained, corpus, train):
    start = trained("transformer")
    tuned = train("transformer", corpus | {"train.init_from": start.path})
    for run, wanted in (start, "a 1 % b"), (tuned, "a 1\u00a0% b"):
        tokenizer = opened(run)[1].assets
        _, (ids, blank) = tokenizer.encode_pairs([("a", "a  1\u00a0%\tb"), ("a", "\u00a0")], None)
        assert (tokenizer.vocabulary.decode_fragment(ids), blank) == (f" {wanted}", [])


def test_a_term_and_a_copied_line_keep_their_spaces(trained, tmp_path):
    glossary = write_lines(tmp_path / "terms.csv", ["en,xx", "red\u00a0fox,z.\u00a0B.  Fuchs"])
    lines = ["red fox", "a red\u00a0fox runs", "100\u202f%"]
    term, sentence, copy = seqloom.load(trained("transformer")).translate(lines, glossary=glossary)
    assert (term, term in sentence, copy) == ("z.\u00a0B. Fuchs", True, lines[2])


@pytest.mark.parametrize(
    ("before", "after"), [("<b>", "</b>"), ('<li><a href="/x">', "</a></li>"), ("<0>", "</0>")]
)
def test_a_line_inside_a_tag_is_translated_as_it_is_alone(before, after, trained):
    model = seqloom.load(trained("transformer"))
    for line in "the red fox", "a <b>dog</b>":
        alone, inside = model.translate([line, before + line + after])
        assert inside == before + alone + after


@pytest.mark.parametrize("line", ["<b>a</b> or <b>b</b>", "<b>a</i>", "<br/>a<br/>", "</b>a<b>"])
def test_tags_at_both_ends_need_not_enclose_a_line(line, trained):
    masked = opened(trained("transformer"))[1].assets.finder.mask(line)
    assert masked.unwrapped() == ("", masked, "")


@pytest.mark.parametrize("mark", ['translate="no"', "id=a translate=no", 'class="a notranslate"'])
def test_html_that_is_marked_as_not_to_be_translated_passes_through(mark, trained):
    name = f"<span {mark}>Red Fox</span>"
    assert name in seqloom.load(trained("transformer")).translate([f"a {name} runs"])[0]


@needs_posix
@pytest.mark.parametrize(
    "command",
    [
        ["translate", "transformer"],
        ["translate", "transformer", "--output", "/dev/stdout"],
        ["generate", "text-lm", "--length", "1", "--prompt", "\x1b[2J \x9b"],
    ],
)
def test_no_command_reaches_a_terminal(command, trained, cli):
    words = [command[0], trained(command[1]).path, *command[2:]]
    line = "\x1b[2 \x9b\n".encode()
    screen, terminal = os.openpty()
    subprocess.run([*SEQLOOM, *words], input=line, stdout=terminal, check=True)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as file, suppress(OSError):  # noqa: PTH123
        while piece := file.read(999):
            shown += piece
    piped = cli(*words, stdin=line).out
    assert "\x1b[2" in piped
    assert shown.decode().replace("\r", "") == piped.replace("\x1b", r"\x1b").replace(
        "\x9b", r"\x9b"
    )
