"""Filling a catalogue only ever adds, and nothing with a structure is translated as lines."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import polib
import pytest
from corpora import sentences, write_lines
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree
from support import fill

import seqloom
from seqloom import InputError
from seqloom.formats.languages import are_different

TEXTS = st.text('ab Zü€/%"\\\n\t\x85\u2028<&', min_size=1, max_size=8)
SOURCES = st.sampled_from(["a dog", "%d files", "EUR", "of\n", 'say "hi"', "%s: %d"])
PLURAL_RULES = {
    1: "nplurals=1; plural=0;",
    2: "nplurals=2; plural=(n != 1);",
    3: "nplurals=3; plural=(n == 1 ? 0 : n == 2 ? 1 : 2);",
}


def po_header(language="de", forms=2):
    rule = f'"Plural-Forms: {PLURAL_RULES[forms]}\\n"\n' if forms else ""
    charset = '"Content-Type: text/plain; charset=UTF-8\\n"\n'
    return f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n{charset}{rule}'


def xliff(units, version=1, source="en", target="de"):
    if version == 2:
        return (
            '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" '
            f'srcLang="{source}" trgLang="{target}"><file id="f">{units}</file></xliff>'
        )
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:sdl="urn:s" xmlns:mq="urn:m" '
        f'version="1.2"><file original="f" source-language="{source}" target-language="{target}">'
        f"<body>{units}</body></file></xliff>"
    )


@st.composite
def po_files(draw):
    """A file's entries, each with the lines in it that are a person's, and whether it is open."""
    count = draw(st.sampled_from([0, 1, 2, 3]))

    def field(keyword, text):
        pieces = draw(st.sampled_from([[text], ["", text], [text[:1], text[1:]]]))
        return f"{keyword} " + "".join(f'"{polib.escape(piece)}"\n' for piece in pieces)

    entries = [(po_header(forms=count), [], False)]
    for number in range(draw(st.integers(1, 6))):
        source = draw(SOURCES | st.just(""))
        comments = draw(st.sampled_from(["", "# mine\n#: a.c:1\n", "#, no-wrap\n", "#, fuzzy\n"]))
        head = comments + field("msgctxt", str(number)) + field("msgid", source)
        ending = "\n" * source.endswith("\n")
        translation = TEXTS.map(
            lambda text, ending=ending: text.strip("\n") + "." * (not text.strip("\n")) + ending
        )
        forms = {"msgstr": draw(translation | st.just(""))}
        if is_plural := draw(st.booleans()):
            head += field("msgid_plural", draw(st.sampled_from([source, ""])))
            own = draw(st.lists(translation | st.just(""), min_size=count or 2, max_size=3))
            forms = {f"msgstr[{index}]": form for index, form in enumerate(own)}
        written = {keyword: field(keyword, form) for keyword, form in forms.items()}
        text = head + "".join(written.values())
        wanted = list(forms.values())
        if is_plural and not any(wanted[count or 2 :]):
            wanted = wanted[: count or 2]
        is_open = bool(source) and not all(wanted)
        if draw(st.integers(0, 5)) == 0:
            lines = text.split("\n")[:-1]
            text, is_open = "".join(f"{'#~ ' * (x[0] != '#')}{x}\n" for x in lines), False
        entries.append((text, [written[x] for x in forms if forms[x] and is_open], is_open))
    return entries


def msgfmt_accepts(path, *options):
    words = ["msgfmt", *options, "-o", path.with_suffix(".mo"), path]
    return not subprocess.run(words, capture_output=True, check=False).returncode


@given(po_files(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\n"]))
def test_filling_a_po_file_changes_nothing_that_was_finished(entries, newline, gap):
    def saved(text):
        return text.replace("\n", newline).encode()

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "x.po")).write_bytes(saved(gap.join(text for text, _, _ in entries)))
        checks = [[], ["--check"]] if shutil.which("msgfmt") else []
        passed = [options for options in checks if msgfmt_accepts(path, *options)]
        assert fill(path, path) == sum(is_open for _, _, is_open in entries)
        rest = path.read_bytes()
        for text, forms, is_open in entries:
            for kept in forms if is_open else [text]:
                _, found, rest = rest.partition(saved(kept))
                assert found, kept
        assert all(msgfmt_accepts(path, *options) for options in passed)
        assert fill(path, path) == 0
        assert not list(Path(folder).glob("*.bak"))


@st.composite
def xliff_units(draw, version):
    """Units with `{}` for their ids, each with whether it may be filled in."""
    code = '<ph id="1"/>'
    written = st.text("aZü€/%#–&<\xa0", min_size=1, max_size=4).map(escape)
    target = draw(st.none() | st.just("") | st.sampled_from([" ", code, f"{code}–"]) | written)
    source = f"<source>a dog {code}</source>"
    open_state, *settled = ["initial", "translated", "reviewed", "final"]
    if version == 1:
        open_state, *settled = [
            "needs-translation",
            "translated",
            "signed-off",
            "final",
            "x-locked",
        ]
    state = draw(st.sampled_from(["", open_state, *settled]))
    if target is None and version == 1:
        state = ""
    marked = f' state="{state}"' if state else ""
    locks = ['translate="no"', 'approved="yes"', 'mq:locked="locked"', "sdl"]
    lock = draw(st.just("") | st.sampled_from(locks[: 1 if version == 2 else None]))
    is_blank = not target or (state == open_state and target.strip() in ("", code))
    is_open = is_blank and state not in settled and not lock
    if version == 2:
        inner = source + ("" if target is None else f"<target>{target}</target>")
        return f'<unit id="{{}}" {lock}><segment{marked}>{inner}</segment></unit>', is_open
    inner = source + ("" if target is None else f"<target{marked}>{target}</target>")
    if lock == "sdl":
        inner, lock = f'{inner}<sdl:seg-defs><sdl:seg id="1" locked="true"/></sdl:seg-defs>', ""
    return f'<trans-unit id="{{}}" {lock}>{inner}</trans-unit>', is_open


def units_of(path):
    units = etree.parse(path).iter("{*}trans-unit", "{*}unit")
    return [etree.tostring(unit, method="c14n") for unit in units]


@pytest.mark.parametrize("version", [1, 2])
@given(st.data())
def test_filling_an_xliff_file_changes_nothing_that_was_finished(version, data):
    units = data.draw(st.lists(xliff_units(version), min_size=1, max_size=6))
    with tempfile.TemporaryDirectory() as folder:
        text = xliff("\n".join(unit.format(n) for n, (unit, _) in enumerate(units)), version)
        (path := Path(folder, "x.xlf")).write_bytes(text.encode())
        before = units_of(path)
        assert fill(path, path) == sum(is_open for _, is_open in units)
        changed = [old != new for old, new in zip(before, units_of(path), strict=True)]
        assert changed == [is_open for _, is_open in units]
        assert fill(path, path) == 0


def test_a_template_is_merged_into_the_catalogue_that_is_there(tmp_path):
    finished = '\n# mine\nmsgid "tree"\nmsgstr "Baum"\n\nmsgid "only here"\nmsgstr "nur hier"\n'
    old = po_header() + finished + '\nmsgid "hill"\nmsgstr ""\n\n#~ msgid "fox"\n#~ msgstr "Fuchs"'
    (output := tmp_path / "de.po").write_text(old)
    entries = {"dog": "", "tree": "", "fox": "", "hill": "Hügel"}
    new = "".join(f'\nmsgid "{source}"\nmsgstr "{target}"\n' for source, target in entries.items())
    (template := tmp_path / "new.pot").write_bytes((po_header("", 0) + new).encode())
    assert fill(template, output) == 1
    assert output.read_bytes().startswith((po_header() + finished).encode())
    assert {x.msgid: (x.msgstr, x.fuzzy) for x in polib.pofile(output) if not x.obsolete} == {
        "tree": ("Baum", False),
        "only here": ("nur hier", False),
        "hill": ("Hügel", False),
        "fox": ("Fuchs", False),
        "dog": ("[dog]", True),
    }
    assert (tmp_path / "de.po.bak").read_text() == old
    assert not shutil.which("msgfmt") or msgfmt_accepts(output)
    assert fill(template, output) == 0
    assert fill(template, output, overwrite=True) == 3
    assert len(list(tmp_path.glob("*.bak"))) == 1


def test_an_xliff_output_keeps_its_finished_units(tmp_path, caplog):
    def unit(number, source, target=""):
        return f'<trans-unit id="{number}"><source>{source}</source>{target}</trans-unit>'

    kept = [unit(1, "tree", "<target>Baum</target>"), unit(9, "fox", "<target>Fuchs</target>")]
    (output := tmp_path / "de.xlf").write_text(
        xliff("".join(kept) + unit(2, "a", "<target>b</target>"))
    )
    before = units_of(output)
    (new := tmp_path / "new.xlf").write_text(xliff(unit(1, "tree") + unit(2, "dog")))
    assert fill(new, output) == 1
    first, changed, last = units_of(output)
    assert ([first, last], b">[dog]<" in changed) == (before[:2], True)
    assert "1 units have changed" in caplog.text
    output.write_text(xliff(kept[0], target="fr"))
    with pytest.raises(InputError, match="has de where .* has fr"):
        fill(new, output)


def test_a_file_that_is_saved_while_it_is_being_filled_gets_a_backup(tmp_path):
    (path := tmp_path / "x.po").write_text('msgid "a"\nmsgstr ""\n')

    def translate(lines):
        path.write_text('msgid "a"\nmsgstr "by hand"\n')
        return lines

    fill(path, path, translate)
    assert "by hand" in (tmp_path / "x.po.bak").read_text()


@pytest.mark.parametrize("told_by", ["settings", "header", "catalogue"])
def test_a_catalogue_of_other_languages_is_refused(told_by, train, tmp_path):
    pairs = [(line, line.upper()) for line in dict.fromkeys(sentences(20, 0))]
    corpus = write_lines(tmp_path / "pairs.csv", ["English,German", *map(",".join, pairs)])
    if told_by == "catalogue":
        units = (
            f"<trans-unit><source>{x}</source><target>{y}</target></trans-unit>" for x, y in pairs
        )
        corpus = write_lines(tmp_path / "pairs.xlf", [xliff("".join(units))])
    source, target = ("en", "de") if told_by == "settings" else (None, None)
    changes = {"data.source": source, "data.target": target, "train.steps": 1}
    run = train("gnmt", changes | {"data.train": corpus, "data.valid": corpus})
    model = seqloom.load(run.path / "model")
    entry = '\nmsgid "a dog"\nmsgstr ""\n'
    unit = '<trans-unit id="1"><source>a dog</source></trans-unit>'
    for name, text, problem in (
        ("x.po", po_header("fr") + entry, "into fr, but the model translates into de"),
        ("fr.po", entry, "into fr"),
        ("x.xlf", xliff(unit, target="fil"), "into fil"),
        ("x.xlf", xliff(unit, source="fr"), "from fr, but the model translates from en"),
    ):
        (path := tmp_path / name).write_text(text)
        with pytest.raises(InputError, match=problem):
            model.translate_file(path, path)
        assert path.read_text() == text
    path.write_text(xliff(unit, source="en-GB", target="de-AT"))
    assert model.translate_file(path, path) == 1


@pytest.mark.parametrize(
    ("one", "other", "differ"),
    [
        ("zh_CN", "zh-TW", True),
        ("sr-Latn", "sr_RS", True),
        ("zh-Hans", "zh_CN", False),
        ("pt_BR", "pt-PT", False),
        ("German", "deu", False),
        ("no", "nb_NO", False),
        ("tgt", "de", False),
        ("und", "de", False),
        ("", "de", False),
    ],
)
def test_languages_differ_by_their_script_too(one, other, differ):
    assert are_different(one, other) == are_different(other, one) == differ


STRUCTURED = {
    "a.csv": ("a table", "keys,en,de\nMENU_SAVE,Save the scene,\nMENU_QUIT,Quit,Beenden\n"),
    "a.json": ("JSON", '{\n  "save": "Save the scene"\n}\n'),
    "a.jsonl": ("JSON", '{"text":"a"}\n{"text":"b"}\n'),
    "a.xml": ("XML", '<resources>\n  <string name="a">Save</string>\n</resources>\n'),
    "a.ts": ("", '<?xml version="1.0"?>\n<!DOCTYPE TS>\n<TS version="2.1"></TS>\n'),
    "a.html": ("HTML", "<!doctype html>\n<p>Save</p>\n"),
    "a.vtt": ("subtitles", "WEBVTT\n\n00:01.000 --> 00:03.500\nSave\n"),
    "a.srt": ("subtitles", "1\n00:00:01,000 --> 00:00:03,500\nSave\n"),
    "a.md": ("Markdown", "Run this:\n\n```sh\nls\n```\n"),
    "a.yml": ("YAML", "en:\n  save: Save the scene\n"),
    "a.properties": ("keys and values", "# Menu\nmenu.save=Save\nmenu.quit=Quit\n"),
    "po.txt": ("a PO file", '# A comment\n\n#: a.c:1\nmsgid "Save"\nmsgstr ""\n'),
    "xliff.txt": ("XLIFF", '<?xml version="1.0"?>\n' + xliff("")),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_a_structured_file_is_not_taken_for_lines(name, trained, cli):
    kind, text = STRUCTURED[name]
    piped = cli("translate", trained("gnmt").path, stdin=text, status=2)
    assert kind in piped.err
    assert not piped.out


@pytest.mark.parametrize("name", ["a.ts", "a.yml", "a.properties", "po.txt", "xliff.txt"])
def test_one_that_cannot_be_translated_is_refused_by_name(name, trained, tmp_path, cli):
    kind, text = STRUCTURED[name]
    (path := tmp_path / name).write_text(text)
    files = "--input", path, "--output", tmp_path / "out.txt"
    error = cli("translate", trained("gnmt").path, *files, status=2).err
    assert f"{path} is " in error
    assert kind in error
    assert not (tmp_path / "out.txt").exists()


@pytest.mark.parametrize(
    "lines",
    [
        ["<b>Save</b> the scene", "<br/>"],
        ["{name} runs.", "[1] A note"],
        ["Yes, please", "No, thanks"],
        ["# of files", "1", "x=1"],
        ['["a"] is a list', "msgid is a keyword"],
    ],
)
def test_lines_that_only_look_like_markup_are_translated(lines, trained, cli):
    assert len(cli("translate", trained("gnmt").path, stdin="\n".join(lines)).lines) == len(lines)
