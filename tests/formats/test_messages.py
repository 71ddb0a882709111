"""The memory, the notes for reviewers, and what a message has besides its words."""

import polib
import pytest
from lxml import etree
from support import bracketed, fill, filler_of

import seqloom
from seqloom import InputError
from seqloom.formats.catalogues import open_catalogue, read_pairs
from seqloom.formats.messages.accelerators import Accelerators
from seqloom.formats.messages.message import Message

pytestmark = pytest.mark.quick

HEADER = 'msgid ""\nmsgstr "Language: xx\\nPlural-Forms: nplurals=3; plural=n==1?0:n<5?1:2;\\n"\n\n'
APPROVED = r"""
msgctxt "verb"
msgid "Open"
msgstr "Otworz"

msgctxt "state"
msgid "Open"
msgstr "Otwarte"

msgid " Up to 255:\n"
msgstr "Do  255 :\n"

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d plik"
msgstr[1] "%d pliki"
msgstr[2] "%d plikow"
"""
XLIFF_1 = (
    '<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
    '<file source-language="en"><body>'
    '<trans-unit id="1"><source>See <g id="1">it</g> <x id="2"/></source>{}</trans-unit>'
    '<trans-unit id="2"><source>See them <x id="2"/></source></trans-unit></body></file></xliff>'
)
XLIFF_2 = (
    '<xliff version="2.0" srcLang="en" xmlns="urn:oasis:names:tc:xliff:document:2.0"><file id="f">'
    '<unit id="1"><segment><source>See <pc id="1">it</pc> <ph id="2"/></source>{}</segment></unit>'
    '<unit id="2"><segment><source>See them <ph id="2"/></source></segment></unit></file></xliff>'
)


def emptied(path, new):
    catalogue = polib.pofile(path)
    for entry in catalogue:
        entry.msgstr, entry.msgstr_plural = "", dict.fromkeys(entry.msgstr_plural, "")
    catalogue.save(new)
    return new


def translations(path):
    return [(x.msgctxt, x.msgid, x.msgstr, x.msgstr_plural, x.fuzzy) for x in polib.pofile(path)]


def test_every_approved_translation_comes_back(trained, tmp_path, cli):
    (memory := tmp_path / "memory.po").write_text(HEADER + APPROVED)
    new, run = emptied(memory, tmp_path / "new.po"), trained("transformer").path
    cli("translate", run, "--input", new, "--output", new, "--memory", memory)
    assert translations(new) == translations(memory)
    (table := tmp_path / "more.tsv").write_text("en\txx\nred fox\trudy lis\n")
    lines = "Up to 255:\nred fox\na dog\n"
    found = cli("translate", run, "--memory", memory, "--memory", table, stdin=lines).lines
    assert found == ["Do  255 :", "rudy lis", *seqloom.load(run).translate(["a dog"])]


def test_a_real_catalogue_comes_back(real, tmp_path):
    memory = real / "godot/train.po"
    new = emptied(memory, tmp_path / "new.po")
    fill(new, new, memory=list(open_catalogue(memory).finished()))
    assert translations(new) == translations(memory)


def test_a_memory_in_another_language_is_refused(train, tmp_path):
    (memory := tmp_path / "fr.po").write_text(HEADER.replace("xx", "fr") + APPROVED)
    model = seqloom.load(train("transformer"), overrides={"data.target": "de"})
    with pytest.raises(InputError, match="has no translations from en into de"):
        model.translate(["Open"], memory=memory)


def test_each_entry_says_where_it_came_from(trained, tmp_path):
    wanted = [
        'msgctxt "menu"\nmsgid "Open"\nmsgstr ""',
        '# Mine\n#: a.c:1\nmsgid " Up to 256:"\nmsgstr ""',
        'msgid "translator-credits"\nmsgstr ""',
        '#~ msgid "Gone"\n#~ msgstr "Brak"',
        'msgctxt "c"\nmsgid "Gone"\nmsgstr ""',
        'msgid "Is the red fox (a dog) asleep?"\nmsgstr ""',
    ]
    (path := tmp_path / "a.po").write_text(HEADER + APPROVED + "\n" + "\n\n".join(wanted))
    assert seqloom.load(trained("transformer")).translate_file(path, path) == 4
    other, near, credits, _, gone, poor = list(polib.pofile(path))[4:]
    assert (other.msgstr, other.fuzzy) == ("Otworz", True)
    assert other.tcomment.startswith("seqloom: from the memory, another context")
    assert near.tcomment.startswith("Mine\nseqloom: from the model, score -")
    assert 'nearest match, 90%: "Up to 255:" -> "Do 255 :"' in near.tcomment
    assert "256" in near.msgstr
    assert (credits.msgstr, gone.msgstr, gone.fuzzy) == ("", "Brak", True)
    assert "failed checks: " in poor.tcomment
    assert "punctuation" in poor.tcomment


@pytest.mark.parametrize(
    ("form", "target", "state"),
    [
        (
            XLIFF_1,
            '<x id="2"/> Zobacz <g id="1">to</g>',
            {"state": "translated", "state-qualifier": "exact-match"},
        ),
        (XLIFF_2, '<ph id="2"/> Zobacz <pc id="1">to</pc>', {}),
    ],
)
def test_xliff_takes_a_match_with_its_own_order_of_tags(form, target, state, tmp_path):
    (memory := tmp_path / "memory.xlf").write_text(form.format(f"<target>{target}</target>"))
    (path := tmp_path / "a.xlf").write_text(form.format(""))
    fill(path, path, memory=list(open_catalogue(memory).finished()), notes=True)
    assert f">{target}</target>" in path.read_text()
    root = etree.parse(path)
    assert dict(root.find(".//{*}target").attrib) == state
    assert [note.text.split(",")[0] for note in root.iter("{*}note")] == [
        "from the memory",
        "from the model",
    ]
    assert len(list(read_pairs(str(path), None, None))) == 1  # the other awaits its review


@pytest.mark.parametrize(
    ("source", "seen", "translation", "wanted"),
    [
        ("&File", "File", "Datei", "&Datei"),
        ("Save &As...", "Save As...", "Datei ablegen", "Datei &ablegen"),
        ("E&xit", "Exit", "\u7d42\u4e86...", "\u7d42\u4e86(&X)..."),
        ("Pre_ferences", "Preferences", "Hilfe", "Hil_fe"),
        ("Show _hidden", "Show hidden", "Alle", "_Alle"),
        ("R&D &amp; more", "R&D &amp; more", "F&E", "F&E"),
        ("Call my_tool()", "Call my_tool()", "Ruf", "Ruf"),
        (
            "The file cannot be\nopened here.\nSize: 3",
            "The file cannot be opened here.",
            "a b c d",
            "a b\nc d\na b c d",
        ),
    ],
)
def test_accelerators_and_wrapped_lines_go_round_the_model(source, seen, translation, wanted):
    given = []
    accelerators = Accelerators.among(["_Open", "Pre_ferences", source])
    filler = filler_of(
        lambda x: given.extend(x) or [translation] * len(x), accelerators=accelerators
    )
    assert filler.fill([Message(source, keeps_lines=True)])[0].text == wanted
    assert given[0] == seen


@pytest.mark.parametrize(
    "code",
    [
        "res://addons/my_tool/plugin.cfg",
        "addons/my_tool/plugin.cfg",
        "%(user_name)s",
        "{ file_name }",
        "--dry_run",
        "https://example.org/q/a&b",
    ],
)
def test_a_span_has_no_accelerator(code):
    accelerators = Accelerators(has_underscores=True)
    assert accelerators.take(f"Open {code} now") == (f"Open {code} now", "")
    assert accelerators.without(f"_Open {code}", f"{code} _auf") == (f"Open {code}", f"{code} auf")


def test_underscores_are_names_where_no_label_has_one():
    accelerators = Accelerators.among(["Call _ready first", "Set node_path"])
    assert accelerators.take("Call _ready first") == ("Call _ready first", "")
    assert accelerators.without("&Open", "\u958b\u304f(&O)") == ("Open", "\u958b\u304f")


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{g, select, f{She} other{They}} left", "{g, select, f{[She left]} other{[They left]}}"),
        (
            "{a, plural, offset:1 other{# x}} in {b, selectordinal, one{#st} other{#th}}",
            "[{a, plural, offset:1 other{[# x]}} in {b, selectordinal, other{[#th]}}]",
        ),
        ("{n, plural, one{a}", "[{n, plural, one{a}]"),
    ],
)
def test_the_text_inside_icu_messages_is_translated(source, wanted):
    assert filler_of(bracketed).fill([Message(source)])[0].text == wanted


def test_an_apostrophe_does_not_quote_a_placeholder():
    (filling,) = filler_of(lambda lines: ["d'{#}"] * len(lines)).fill(
        [Message("{n, plural, other{of #}}")]
    )
    assert filling.text == "{n, plural, other{d\u2019#}}"
