"""Translating documents: the text changes, and nothing else does."""

import csv
import io
import json
import random
import re
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import pysubs2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from markdown_it import MarkdownIt
from support import fill

from seqloom import InputError
from seqloom.formats.translatable.counterparts import read_keyed

pytestmark = pytest.mark.quick

DOCUMENTS = {
    "a.md": """---
slug: start
---
# Open a `file` {#top}

Open the **Project Manager** and
select *new*, or see [the guide](a_b.md#c "Tip") and ![a window](a.png).

> - [x] Save it,
>   then quit.

```python
print("it stays")
```

| Setting | a \\| b |
| --- | --- |
| [Home](/) | 640 |

<p title="A tip">Some text</p>
""",
    "a.html": """<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>A page</title>
<style>b { color: red }</style><script>if (a < b) x("<p>no")</script>
<p>Click <a href="/?a&amp;b" title='Save it'>here</a> to
  run <code>ls <b>now</b></code> &amp; go.<p translate="no">Acme<p>More
<nav><a href="/">Home</a> <a href="/b">About</a></nav><img alt=Logo><pre>git add</pre>""",
    "a.srt": "1\r\n00:00:01,000 --> 00:00:03,500\r\nOpen the project and\r\n<i>save</i> it.\r\n\r\n"
    "2\r\n00:00:04,000 --> 00:00:05,000\r\n{\\an8}- Is it?\r\n- Yes.\r\n",
    "a.vtt": "WEBVTT\n\nNOTE stays\n\nname\n00:01.000 --> 00:03.500 align:start\n"
    "<v Ann>Salt &amp; oil\n",
    "a.json": '{"a": "Say \\"hi\\"", "n": 1.50, "file_one": "One file",\n'
    ' "file_other": "{{count}} files", "menu": {"items": ["Open", ""]}}',
    "a.arb": '{"@@locale": "en", "f": "Has {n, plural, =0{no file} one{# file} other{# files}}.",'
    ' "@f": {"description": "It stays"}}',
    "a.xml": """<?xml version="1.0" encoding="utf-8"?>
<resources xmlns:xliff="urn:oasis:names:tc:xliff:document:1.2">
  <string name="app" translatable="false">Acme</string><!-- caf\u00e9 -->
  <string name="a">Can\\'t open <xliff:g id="f">%1$s</xliff:g>.\\nTry <b>again</b>.</string>
  <string name="ref">@string/a</string><string name="c"><![CDATA[A <b>b</b>]]></string>
  <plurals name="p">
    <item quantity="one">%d file</item>
    <item quantity="other">%d files</item>
  </plurals>
</resources>
""",
}


def shouting(lines):
    return [
        re.sub(r"<.*?>|\{.*?\}+|%\S*[sd]|(.)", lambda x: (x[1] or "").upper() or x[0], y)
        for y in lines
    ]


def translated(name, text, translate, language="de"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(text.encode())
        fill(Path(folder, name), Path(folder, f"new-{name}"), translate, language)
        return Path(folder, f"new-{name}").read_bytes().decode()


CHANGES = {
    "a.md": [
        ("Open a ", "OPEN A "),
        (
            "Open the **Project Manager** and\nselect *new*, or see [the guide]",
            "OPEN THE **PROJECT MANAGER** AND SELECT *NEW*, OR SEE [THE GUIDE]",
        ),
        (" and ![a window]", " AND ![A WINDOW]"),
        ("Save it,\n>   then quit.", "SAVE IT, THEN QUIT."),
        ("Setting | a \\| b", "SETTING | A \\| B"),
        ("Home", "HOME"),
        ('A tip">Some text', 'A TIP">SOME TEXT'),
    ],
    "a.html": [
        ('"en"', '"de"'),
        *(
            (x, x.upper())
            for x in ("A page", "Click", "Save it", "here", "More", "Home", "About", "Logo", "go.")
        ),
        (" to\n  run", " TO RUN"),
    ],
    "a.srt": [
        ("Open the project and\r\n<i>save</i> it", "OPEN THE PROJECT\r\nAND <i>SAVE</i> IT"),
        ("Is it", "IS IT"),
        ("Yes", "YES"),
    ],
    "a.vtt": [("Salt &amp; oil", "SALT &amp; OIL")],
    "a.json": [(x, x.upper()) for x in ("Say", "hi", "One file", " files", "Open")],
    "a.arb": [
        ('"en"', '"de"'),
        (
            "Has {n, plural, =0{no file} one{# file} other{# files}}.",
            "{n, plural, =0{HAS NO FILE.} one{HAS # FILE.} other{HAS # FILES.}}",
        ),
    ],
    "a.xml": [
        *((x, x.upper()) for x in ("Can\\'t open", "Try", "again", " files", " file")),
        ("<b>b<", "<b>B<"),
    ],
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_only_the_text_for_readers_changes(name):
    wanted = DOCUMENTS[name]
    for old, new in CHANGES[name]:
        assert old in wanted
        wanted = wanted.replace(old, new)
    assert translated(name, DOCUMENTS[name], shouting) == wanted


def test_a_sentence_is_translated_whole_across_lines_and_marks():
    seen = []
    for name in "a.md", "a.html", "a.srt":
        translated(name, DOCUMENTS[name], lambda lines: seen.extend(lines) or lines)
    assert {
        "Open the <g1>Project Manager</g1> and select <g3>new</g3>, "
        "or see <g5>the guide</g5> and <x7/>.",
        "Click <g1>here</g1> to run <x3/> & go.",
        "Open the project and <g1>save</g1> it.",
        "About",
    } <= set(seen)


def test_plurals_get_the_forms_of_the_target():
    polish = json.loads(translated("a.json", DOCUMENTS["a.json"], shouting, "pl"))
    assert [key for key in polish if "_" in key] == [
        f"file_{x}" for x in ("one", "few", "many", "other")
    ]
    russian = json.loads(translated("a.json", DOCUMENTS["a.json"], shouting, "ru"))
    assert russian["file_one"] == "{{count}} FILES"  # it also serves 21
    japanese = etree.fromstring(translated("a.xml", DOCUMENTS["a.xml"], shouting, "ja").encode())
    assert japanese.xpath("//@quantity") == ["other"]
    message = json.loads(translated("a.arb", DOCUMENTS["a.arb"], shouting, "pl"))["f"]
    assert re.findall(r" (\S+)\{", message) == ["=0", "one", "few", "many", "other"]


# Documents that are drawn at random, and what a parser sees of each besides its text.

WORDS = st.sampled_from(
    ["save", "Open it", "the file", "caf\u00e9.", "2 of 3", "(now)", "a_b", "it's"]
)


def phrases(marks, gaps=(" ",)):
    piece = st.builds(str.format, st.sampled_from(["{}", "{}", *marks]), WORDS)
    return st.builds(str.join, st.sampled_from(gaps), st.lists(piece, min_size=1, max_size=4))


def made_of(forms, inner, around="{}", between="\n"):
    blocks = st.lists(st.builds(str.format, st.sampled_from(forms), inner), min_size=1, max_size=4)
    return blocks.map(lambda own: around.format(between.join(own)))


def markdown_structure(text):
    def walk(tokens):
        for x in tokens or ():
            if x.type in ("html_block", "html_inline"):
                yield html_structure(x.content)
            elif x.type not in ("text", "text_special", "softbreak"):
                yield (
                    x.type,
                    x.tag,
                    x.attrs,
                    x.content if x.type in ("fence", "code_inline") else "",
                )
                yield from walk(x.children)

    return list(walk(MarkdownIt().enable(["table", "strikethrough"]).parse(text)))


def html_structure(text):
    events = []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attrs):
            events.append((tag, [(name, name in ("alt", "title") or x) for name, x in attrs]))

        def handle_data(self, data):
            if events and events[-1][0] in ("script", "pre", "code"):
                events.append(("data", data))

        handle_endtag = handle_comment = staticmethod(events.append)

    Parser().feed(text)
    return events


def subtitle_structure(text):
    cues = pysubs2.SSAFile.from_string(text, keep_html_tags=True)
    return [(x.start, x.end, re.findall("</?i>", x.text), bool(x.text.strip())) for x in cues]


def json_structure(text):
    def shape(x):
        if isinstance(x, dict):
            return [
                (key, value if key.startswith("@") else shape(value)) for key, value in x.items()
            ]
        if isinstance(x, str):
            return re.findall(r"\{n, plural,|(?:one|other)\{", x) if "plural" in x else str
        return list(map(shape, x)) if isinstance(x, list) else x

    return shape(json.loads(text))


def android_structure(text):
    root = etree.fromstring(text.encode())
    for string in root.iter("string", "item"):
        content = re.sub(r"\\.", "x", "".join(string.itertext()))
        assert content.startswith('"') or not re.search(r"""['"]|^[@?](?!string/)""", content)
    return [(x.tag, dict(x.attrib)) for x in root.iter()]


MARKDOWN = phrases(
    [
        "**{}**",
        "*{}*",
        "~~{}~~",
        "`{}`",
        "[{}](a.md)",
        "[**{}**][r]",
        "![{}](a.png)",
        "<b>{}</b>",
        "\\*{}",
        "{} &amp;",
    ],
    (" ", "\n", "  \n"),
)
HTML = phrases(
    [
        "<b>{}</b>",
        '<a href="/" title="A tip">{}</a>',
        "<code>{}</code>",
        "{}<br>",
        "{} &lt;",
        "<!--{}-->",
    ],
    (" ", "\n"),
)
CUE = phrases(["<i>{}</i>", "- {}"], (" ", "\n"))
STRING = phrases(["{}\n", '"{}"', "{{n, plural, one{{# file}} other{{# {}}}}}"]).map(json.dumps)
ANDROID = phrases(["<b>{}</b>", "{}\\n", "{} &amp;", "<![CDATA[{}]]>"]).map(
    lambda x: x.replace("'", "\\'")
)
FORMATS = {
    "a.md": (
        made_of(
            [
                "{}",
                "# {}",
                "- {}",
                "1. {}",
                "> {}",
                "{}\n===",
                "| a | b |\n|-|-|\n| {} | c |",
                "```\n{}\n```",
            ],
            MARKDOWN,
            "{}\n\n[r]: b.md\n",
            "\n\n",
        ),
        markdown_structure,
    ),
    "a.html": (
        made_of(
            [
                "<p>{}</p>",
                "<li>{}",
                "<td>{}<img alt=Logo>",
                "<pre>{}</pre>",
                "<script>{}</script>",
                "{}",
            ],
            HTML,
        ),
        html_structure,
    ),
    "a.srt": (made_of(["1\n00:00:01,000 --> 00:00:02,000\n{}\n"], CUE), subtitle_structure),
    "a.vtt": (
        made_of(["00:01.000 --> 00:02.000 line:0\n{}\n"], CUE, "WEBVTT\n\n{}"),
        subtitle_structure,
    ),
    "a.json": (
        made_of(['"a": {}', '"b": [{}, 1]', '"c": {{"d": {}}}'], STRING, "{{{}}}", ",\n"),
        json_structure,
    ),
    "a.arb": (
        made_of(['"a": {}', '"@a": {{"description": {}}}'], STRING, "{{{}}}", ",\n"),
        json_structure,
    ),
    "a.xml": (
        made_of(
            [
                '<string name="a">{}</string>',
                '<string name="q">"{}"</string>',
                '<string-array name="b"><item>{}</item></string-array>',
            ],
            ANDROID,
            "<resources>\n{}\n</resources>",
        ),
        android_structure,
    ),
}
NOISE = [
    *"*_`[]<>&#|\\\"'!-+=~@?{} ",
    "1.",
    "-->",
    "]]>",
    "**",
    "&amp;",
    "word",
    "\u00fc",
    " ",
    " ",
]


def babbling(seed, keeps_tags):
    chance = random.Random(seed)

    def noise():
        return "".join(chance.choices(NOISE, k=chance.randint(0, 4)))

    def babble(line):
        kept = re.findall(r"</?[gx]\d+/?>|\{#\d*\}", line) if keeps_tags else []
        return " ".join("".join(x + noise() for x in ["", *kept]).split())

    return lambda lines: list(map(babble, lines))


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=80)
@given(st.data(), st.sampled_from(["\n", "\r\n"]), st.integers(0, 1000), st.booleans())
def test_copying_gives_the_file_back_and_babbling_keeps_its_structure(
    name, data, end, seed, keeps_tags
):
    documents, structure = FORMATS[name]
    text = data.draw(documents).replace("\n", end)
    assert translated(name, text, list) == text
    assert structure(translated(name, text, babbling(seed, keeps_tags))) == structure(text)


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_that_has_learned_nothing_keeps_the_structure(name, trained, tmp_path, cli):
    (tmp_path / name).write_bytes(DOCUMENTS[name].encode())
    output = tmp_path / f"new-{name}"
    cli("translate", trained("transformer").path, "--input", tmp_path / name, "--output", output)
    text, structure = output.read_bytes().decode(), FORMATS[name][1]
    assert text != DOCUMENTS[name]
    assert structure(text.replace('"xx"', '"en"')) == structure(DOCUMENTS[name])


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        (
            "keys,en,de\nA,Save,\nB,Quit,Ende\nC,Quit,\n",
            "keys,en,de\nA,Save,SAVE\nB,Quit,Ende\nC,Quit,Ende\n",
        ),
        ("keys;English\nA;Save\n", "keys;English;de\nA;Save;SAVE\n"),
        ("id,text\n1,Save\n", "id,text,de\n1,Save,SAVE\n"),
    ],
)
def test_a_table_gets_its_empty_cells(table, wanted):
    assert translated("a.csv", table, shouting) == wanted


CELLS = st.lists(st.sampled_from(["Save", "a, b", 'the "door"', "%s", "one;\nTwo"]), min_size=1)


@given(
    st.lists(st.tuples(CELLS.map(" ".join), st.booleans()), min_size=1, unique_by=lambda x: x[0]),
    st.sampled_from(",;\t"),
    st.integers(0, 1000),
)
def test_copying_fills_a_table_with_its_sources_and_babbling_keeps_its_cells(rows, sign, seed):
    def saved(target_of):
        cells = [
            [n, text, "Ende" if is_done else target_of(text)]
            for n, (text, is_done) in enumerate(rows)
        ]
        csv.writer(stream := io.StringIO(), delimiter=sign).writerows([["id", "en", "de"], *cells])
        return stream.getvalue()

    def kept(table):
        cells = csv.reader(io.StringIO(table), delimiter=sign)
        return [(key, source, target == "Ende") for key, source, target in cells]

    table = saved(lambda _: "")
    assert translated("a.csv", table, list) == saved(str)
    assert kept(translated("a.csv", table, babbling(seed, False))) == kept(table)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"a": "b",\n}', "a.json, line 2: not valid JSON"),
        ("a.xml", "<resources>\n<string></resources>", "a.xml, line 2: not valid XML"),
        ("a.xml", "<svg/>", "only Android's <resources>"),
        ("a.srt", "Some text\n", "has no times"),
        ("a.md", "a\n\0", "a.md, line 2: it has a NUL"),
    ],
)
def test_a_faulty_document_is_named(name, text, message):
    with pytest.raises(InputError, match=message):
        translated(name, text, shouting)


def test_a_document_is_not_replaced_by_its_translation(tmp_path):
    (tmp_path / "a.md").write_text("Text")
    with pytest.raises(InputError, match="also an input"):
        fill(tmp_path / "a.md", tmp_path / "a.md")


@pytest.mark.parametrize(
    ("names", "form"),
    [
        (("en.json", "de.json"), '{{"a": "{}", "b": {{"c": "{}"}}}}'),
        (
            ("en/app.json", "de/app.json"),
            '{{"a": {{"message": "{}"}}, "b": {{"message": "{}", "description": "A"}}}}',
        ),
        (("app_en.arb", "app_de.arb"), '{{"a": "{}", "@a": {{"description": "A b"}}, "b": "{}"}}'),
        (
            ("values/strings.xml", "values-de/strings.xml"),
            '<resources><string name="a">{}</string><string name="b">{}</string></resources>',
        ),
    ],
)
def test_files_of_keys_and_values_are_corpora(names, form, tmp_path):
    from seqloom.tasks.translation.corpus.parallel_text import ParallelText
    from seqloom.tasks.translation.settings import PairDataSettings

    files = [tmp_path / name for name in names]
    for file, texts in zip(files, [("Save", "Quit"), ("Sichern", "Ende")], strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(form.format(*texts))
    for paths in [tmp_path], files[1:], files:
        text = ParallelText(list(map(str, paths)), PairDataSettings(target="de"))
        assert list(text.examples()) == [("Save", "Sichern"), ("Quit", "Ende")]


def android(*texts):
    strings = (f'<string name="s{n}">{text}</string>' for n, text in enumerate(texts))
    return f'<resources xmlns:xliff="x">{"".join(strings)}</resources>'


@pytest.mark.parametrize(
    ("name", "text", "changes"),
    [
        ("a.html", "<p><?php echo $a->name; ?> saved <%= b.name %></p>", ["saved"]),
        ("a.html", '<p title="<?= f("a") ?> now">{% if a <b %}Saved</p>', ["now", "Saved"]),
        ("a.html", '<table><tr><td translate="no">Acme<tr><td>Saved</table>', ["Saved"]),
        ("a.html", '<dl><dt translate="no">Acme<dd>Saved</dl>', ["Saved"]),
        ("a.md", '<div translate="no">\n\nAcme\n\n</div>\n\nSaved\n', ["Saved"]),
        ("a.md", "---\n\ntitle: a\nlayout: b\n---\nPay \\$5\n", ["Pay"]),
        ("a.xml", android('<![CDATA[See <a href="b">more</a>]]>'), ["See", "more"]),
        ("a.xml", '<resources><item type="string" name="a">Saved</item></resources>', ["Saved"]),
        ("a.xml", '<resources><string type="b" name="a">Saved</string></resources>', ["Saved"]),
        ("a.json", '{"size_few": "Some", "size_other": "Rest"}', ["Some", "Rest"]),
        ("a.json", '{"$schema": "a", "b": {"message": "Saved", "id": "c"}}', ["Saved"]),
    ],
)
def test_what_is_for_programs_stays(name, text, changes):
    wanted = re.sub("|".join(changes), lambda word: word[0].upper(), text)
    assert translated(name, text, shouting) == wanted


def test_a_sentence_goes_on_over_lines_that_have_their_own_italics():
    text = "1\n00:00:01,000 --> 00:00:03,000\n<i>Open it and</i>\n<i>run it.</i>\n"
    replies = {"Open it and run it.": "Mach auf und los."}
    found = translated("a.srt", text, lambda lines: [replies[x] for x in lines])
    assert found.endswith("\n<i>Mach auf</i>\n<i>und los.</i>\n")


def test_a_mark_beside_a_plural_is_not_copied_into_its_branches():
    text = "<p><b>Drop</b> {n, plural, one{# file} other{# files}} now</p>"
    wanted = "<p><b>DROP</b> {n, plural, one{# FILE} other{# FILES}} NOW</p>"
    assert translated("a.html", text, shouting) == wanted


def test_an_approved_string_of_android_comes_back_with_its_own_marks(trained, tmp_path, cli):
    first, second = (f'<xliff:g id="a{n}">%{n}$s</xliff:g>' for n in (1, 2))
    texts = {
        "values": android(f"Move {first} to {second}", "10 MB left", f"Drop {first}"),
        "values-de": android(f"Nach {second} mit {first}", "10\\u00A0MB <b>frei</b>", "%1$s weg"),
    }
    for folder, text in texts.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "strings.xml").write_text(text)
    original, memory = (tmp_path / x / "strings.xml" for x in ("values", "values-de"))
    files = "--input", original, "--memory", memory, "--output", tmp_path / "new.xml"
    cli("translate", trained("transformer").path, "data.target=de", *files)
    assert (tmp_path / "new.xml").read_text() == texts["values-de"]
    (_, moved), *_ = read_keyed(str(original), str(memory), "utf-8")
    assert moved.translation == "Nach <x2/> mit <x1/>"
