"""A translator's files: training on TMX, XLIFF and PO, and filling in the last two."""

import gzip
import re
import shutil
import subprocess

import polib
import pytest
from lxml import etree
from support import bracketed, fill

import seqloom
from seqloom import InputError
from seqloom.tasks.translation.corpus.parallel_text import ParallelText
from seqloom.tasks.translation.settings import PairDataSettings

pytestmark = pytest.mark.quick

PO = r"""# A comment
msgid ""
msgstr ""
"Project-Id-Version: x\n"
"PO-Revision-Date: 2020-01-01 00:00+0000\n"
"Last-Translator: x\n"
"Language-Team: x\n"
"Language: de\n"
"MIME-Version: 1.0\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Content-Transfer-Encoding: 8bit\n"
"Plural-Forms: nplurals=2; plural=(n != 1);\n"

#: a.c:1
msgid ""
"a "
"door"
msgstr "eine T\303\274r"

#, fuzzy
msgid "a guess"
msgstr "geraten"

#: a.c:2
#, c-format
msgid "a \"dog\" %s\nruns %d\a\n"
msgstr ""

#| msgid "old"
msgctxt "menu"
msgid "the fox"
msgstr ""
""

#, c-format
msgid "%d hill"
msgid_plural "%d hills"
msgstr[0] ""
msgstr[1] ""

msgid "tree"
msgid_plural "trees"
msgstr[0] "Baum"
msgstr[1] "Bäume"

#~ msgid "gone"
#~ msgstr "weg"
"""
FILLED_PO = (
    PO.replace("#, c-format", "#, fuzzy, c-format")
    .replace('\\a\\n"\nmsgstr ""', '\\a\\n"\nmsgstr "[a \\"dog\\" %s\\nruns %d\\007]\\n"')
    .replace("#| msgid", "#, fuzzy\n#| msgid")
    .replace('fox"\nmsgstr ""\n""', 'fox"\nmsgstr "[the fox]"')
    .replace('[0] ""\nmsgstr[1] ""', '[0] "[%d hill]"\nmsgstr[1] "[%d hills]"')
)
XLIFF_1 = """<?xml version='1.0' encoding="UTF-8"?>
<!-- A comment -->
<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2">
  <file source-language="en-US" target-language="de" datatype="plaintext" original="x">
    <body>
      <trans-unit id="1">
        <source>a <g id="1">door</g></source>
        <target>eine <mrk mtype="term"><g id="1">Tür</g></mrk></target>
      </trans-unit>
      <trans-unit id="2">
        <source>a guess</source>
        <target state="needs-review-translation">geraten</target>
      </trans-unit>
      <trans-unit id="3">
        <source>a <g id="2">dog</g> &amp; <ph id="3">&lt;br&gt;</ph> {{ n }}</source>
        <note>stays</note>
      </trans-unit>
      <trans-unit id="4">
        <source>the fox</source>
        <target state="new">the fox</target>
      </trans-unit>
      <group translate="no"><trans-unit id="5"><source>code</source></trans-unit></group>
    </body>
  </file>
</xliff>
"""
REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'
FILLED_XLIFF_1 = XLIFF_1.replace(
    "<note>",
    f'<target {REVIEW}>[a <g id="2">dog</g> &amp; <ph id="3">&lt;br&gt;</ph> {{{{ n }}}}]</target>'
    "\n        <note>",
).replace('state="new">the fox', f"{REVIEW}>[the fox]")
XLIFF_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" \
srcLang="en" trgLang="de">
 <file id="f"><unit id="1">
  <segment><source>a <pc id="1">door</pc></source>
   <target>eine <pc id="1">Tür</pc></target></segment>
  <segment state="initial"><source>a guess</source><target>geraten</target></segment>
  <segment><source>a <ph id="2"/>dog</source></segment>
 </unit></file>
</xliff>"""
FILLED_XLIFF_2 = XLIFF_2.replace(
    '<segment><source>a <ph id="2"/>dog</source>',
    '<segment state="translated" subState="seqloom:needs-review">'
    '<source>a <ph id="2"/>dog</source><target>[a <ph id="2"/>dog]</target>',
)
TMX = """<?xml version="1.0"?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="EN-GB"/><body>
<tu><tuv xml:lang="de-DE"><seg>eine <bpt i="1">&lt;b&gt;</bpt>Tür</seg></tuv>
    <tuv xml:lang="EN-GB"><seg>a <bpt i="1">&lt;b&gt;</bpt>door</seg></tuv></tu>
<tu><tuv lang="EN-GB"><seg>alone</seg></tuv><tuv lang="de-DE"><seg/></tuv></tu>
</body></tmx>
"""
PAIRS = {
    "x.po": (PO, [("a door", "eine Tür"), ("tree", "Baum"), ("trees", "Bäume")]),
    "x.xlf": (XLIFF_1, [("a <g1>door</g1>", "eine <g1>Tür</g1>")]),
    "x.XLIFF": (XLIFF_2, [("a <pc1>door</pc1>", "eine <pc1>Tür</pc1>")]),
    "x.tmx": (TMX, [("a <bpt1/>door", "eine <bpt1/>Tür")]),
}
FILLED = {"x.po": FILLED_PO, "x.xlf": FILLED_XLIFF_1, "x.XLIFF": FILLED_XLIFF_2}


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def pairs_in(path, source=None, target=None):
    return list(
        ParallelText([str(path)], PairDataSettings(source=source, target=target)).examples()
    )


@pytest.mark.parametrize("name", PAIRS)
def test_only_finished_translations_are_read_in_either_direction(name, tmp_path):
    text, pairs = PAIRS[name]
    path = write(tmp_path / name, text)
    packed = tmp_path / f"{name}.gz"
    packed.write_bytes(gzip.compress(text.encode()))
    assert pairs_in(path) == pairs_in(packed, "en", "de") == pairs_in(path, None, "German") == pairs
    assert pairs_in(path, "de", "en") == [pair[::-1] for pair in pairs]
    with pytest.raises(InputError, match="has no translations from en into fr; it has"):
        pairs_in(path, "en", "fr")


def test_a_flag_needs_no_space_before_it(tmp_path):
    assert pairs_in(write(tmp_path / "x.po", PO.replace("#, ", "#,"))) == PAIRS["x.po"][1]


def test_a_folder_gives_the_files_of_the_target_language(tmp_path):
    for code in "de_DE", "es_AR", "es_MX":
        text = PO.replace("Language: de", f"Language: {code}").replace("Baum", code)
        write(tmp_path / code / "x.po", text)
    write(tmp_path / "x.pot", 'msgid "tree"\nmsgstr ""\n')
    for target, wanted in ("de", ["de_DE"]), ("es-mx", ["es_MX"]), ("de,es_AR", ["de_DE", "es_AR"]):
        assert [y for x, y in pairs_in(tmp_path, "en", target) if x == "tree"] == wanted
    for target in None, "es":
        with pytest.raises(InputError, match="es_AR, es_MX; choose with data.target"):
            pairs_in(tmp_path, "en", target)


def test_english_originals_are_not_taken_for_another_language(tmp_path, caplog):
    for code in "de", "de_DE", "en_GB", "fr":
        text = PO.replace("Language: de", f"Language: {code}").replace("Baum", code)
        write(tmp_path / f"{code}.po", text)
    pairs = pairs_in(tmp_path, "de", "en")
    assert (("de", "tree") in pairs, ("tree", "en_GB") in pairs) == (True, False)
    assert "do not say" not in caplog.text
    with pytest.raises(InputError, match="has no finished translations in fr"):
        pairs_in(tmp_path, "de", "fr")


def test_a_blank_language_is_that_of_the_folder_or_else_is_named(tmp_path, caplog):
    for code in "de", "fr":
        text = PO.replace("Language: de", "Language: ").replace("Baum", code)
        write(tmp_path / "locale" / code / "LC_MESSAGES/django.po", text)
        write(tmp_path / "flat" / f"{code}.po", text)
    assert [y for x, y in pairs_in(tmp_path / "locale", "en", "fr") if x == "tree"] == ["fr"]
    assert "do not say" not in caplog.text
    pairs_in(tmp_path / "flat", "en", "fr")
    assert "do not say which language they translate into" in caplog.text


def test_the_cache_tells_a_file_from_its_copy_in_a_folder_that_names_a_language(tmp_path):
    text = PO.replace("Language: de", "Language: ")
    data = PairDataSettings(source="de", target="en")
    reversed_by_folder, as_it_stands = (
        ParallelText([str(write(tmp_path / folder / "django.po", text))], data).index.keys
        for folder in ("de/LC_MESSAGES", "flat")
    )
    assert set(reversed_by_folder).isdisjoint(as_it_stands)


def test_sentences_that_a_tool_has_only_marked_are_not_translations(tmp_path):
    def with_target(first, second):
        marks = (f'<mrk mtype="seg" mid="{n}">{x}</mrk>' for n, x in enumerate([first, second]))
        target = f'<target><g id="1">{"".join(marks)}</g></target>'
        return write(tmp_path / "x.xlf", XLIFF_1.replace("<note>stays</note>", target))

    for first, filled in ("", 2), ("Ein Hund.", 1):
        path = with_target(first, "")
        assert pairs_in(path) == PAIRS["x.xlf"][1]
        assert fill(path, path, bracketed, "de") == filled


def test_columns_stay_apart_and_a_header_gains_the_plural_forms(tmp_path):
    text = PO.replace('"Plural-Forms: nplurals=2; plural=(n != 1);\\n"\n', "")
    text = text.replace("Language: de", "Language: ru").replace("the fox", "-h   help\\tmore")
    path = write(tmp_path / "x.po", text)
    fill(path, path, bracketed, "ru")
    filled = polib.pofile(path)
    assert filled.find("-h   help\tmore").msgstr == "[-h]   [help]\t[more]"
    assert filled.metadata["Plural-Forms"].startswith("nplurals=3;")


def test_a_memory_of_several_languages_needs_a_choice(tmp_path):
    path = write(
        tmp_path / "x.tmx", TMX.replace("</tu>", '<tuv lang="fr"><seg>porte</seg></tuv></tu>')
    )
    with pytest.raises(InputError, match="line 4: the target could be de, fr; choose with"):
        pairs_in(path)
    assert pairs_in(path, "de", "fr") == [("eine <bpt1/>Tür", "porte")]


@pytest.mark.parametrize("name", FILLED)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("iso-8859-1", "\n")]
)
def test_filling_changes_nothing_else(name, encoding, newline, tmp_path):
    def saved(text):
        if encoding == "iso-8859-1":
            text = text if "UTF-8" in text else f'<?xml version="1.0" encoding="UTF-8"?>{text}'
            text = text.replace("UTF-8", encoding).replace(r"\303\274", r"\374")
        return text.replace("\n", newline).encode(encoding)

    (path := tmp_path / name).write_bytes(saved(PAIRS[name][0]))
    assert fill(path, path, bracketed, "de") == {"x.po": 3, "x.xlf": 2}.get(name, 1)
    assert path.read_bytes() == saved(FILLED[name])
    assert fill(path, path, bracketed, "de") == 0
    assert path.read_bytes() == saved(FILLED[name])
    assert pairs_in(path) == PAIRS[name][1]


@pytest.mark.parametrize(
    ("language", "wanted"),
    [("ja", ["[%d hills]"]), ("de", ["[a hill]", "[%d hills]"]), ("ru", ["[%d hills]"] * 3)],
)
def test_a_template_gets_the_plural_forms_of_the_language(language, wanted, tmp_path):
    template = PO.replace("Language: de", "Language: ").replace('"%d hill"', '"a hill"')
    template = template.replace(
        "nplurals=2; plural=(n != 1)", "nplurals=INTEGER; plural=EXPRESSION"
    )
    path = write(tmp_path / "x.pot", template.replace("UTF-8", "CHARSET"))
    fill(path, tmp_path / "x.po", bracketed, language)
    filled = polib.pofile(tmp_path / "x.po")
    assert list(filled.find("a hill").msgstr_plural.values()) == wanted
    assert f"nplurals={len(wanted)};" in filled.metadata["Plural-Forms"]
    assert filled.metadata["Content-Type"].endswith("UTF-8")


def test_inline_elements_survive_a_model_that_loses_tags(tmp_path):
    path = write(tmp_path / "x.xlf", XLIFF_1)
    fill(path, path, lambda lines: ["<&\x07" for _ in lines], "de")
    target = etree.parse(path).find(".//{*}trans-unit[@id='3']/{*}target")
    assert list(target.itertext()) == ["<& ", "<&", " <& ", "<br>", " <&"]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("x.po", PO.replace('"geraten"', '"geraten'), "line 22: a string has no closing quote"),
        ("x.po", PO.replace("#, fuzzy", "fuzzy"), "line 20: this is not valid"),
        ("x.po", PO.replace("UTF-8", "ASCII"), "line 44: not ASCII text"),
        ("x.po", PO.replace("(n != 1)", "import os"), "its Plural-Forms cannot be read"),
        ("x.po", PO.replace("(n != 1)", "(n !=!1)"), "its Plural-Forms cannot be read"),
        ("x.po", PO.replace('msgid "tree"', 'msgid[0] "tree"'), "line 41: this is not valid"),
        ("x.xlf", XLIFF_1.replace("</note>", ""), "line 17: not valid XML"),
        ("x.xlf", TMX, "is not XLIFF"),
        ("x.tmx", XLIFF_1, "is not TMX"),
        ("x.tmx", TMX.replace("door", "&nbsp;"), "line 5: &nbsp; is an entity"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(name, text, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        pairs_in(write(tmp_path / name, text))


@pytest.mark.parametrize("name", ["x.XLIFF", "x.tmx"])
def test_an_entity_never_reads_another_file(name, tmp_path):
    secret = write(tmp_path / "other.txt", "not to be read")
    body = PAIRS[name][0][PAIRS[name][0].index("<tmx" if name == "x.tmx" else "<xliff") :]
    declaration = f'<!DOCTYPE x [<!ENTITY other SYSTEM "{secret.as_uri()}">]>'
    with pytest.raises(InputError, match="&other; is an entity"):
        pairs_in(write(tmp_path / name, declaration + body.replace("door", "&other;")))


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ('msgid "a"', "line 1: this msgid has no msgstr after it"),
        ('msgid "a"\nmsgid_plural "b"', "line 2: this msgid_plural has no msgstr[N] after it"),
        ('msgid "a"\nmsgid_plural "b"\nmsgstr "c"', "line 2: this msgid_plural has no msgstr[N]"),
        ('msgid "a"\nmsgstr[0] "b"', "line 1: this msgid has no msgstr after it"),
        ('msgid "a"\nmsgstr ""\nmsgstr "b"', "line 3: this "),
    ],
)
@pytest.mark.parametrize("rest", ["# The end\n", '\n# The next\nmsgid "d"\nmsgstr "e"\n'])
def test_a_translation_never_lands_in_another_entry(entry, problem, rest, tmp_path):
    (path := tmp_path / "de.po").write_text(f"{entry}\n{rest}")
    with pytest.raises(InputError, match=re.escape(problem)):
        fill(path, tmp_path / "filled.po", bracketed, "de")
    assert not (tmp_path / "filled.po").exists()


def test_a_blank_line_between_plural_forms_does_not_double_them(tmp_path):
    (path := tmp_path / "de.po").write_text(
        'msgid "a"\nmsgid_plural "b"\nmsgstr[0] ""\n\nmsgstr[1] ""\n\n'
    )
    fill(path, path, bracketed, "de")
    assert path.read_text().endswith('"b"\nmsgstr[0] "[a]"\nmsgstr[1] "[b]"\n\n')


def test_a_model_trains_on_a_folder_and_fills_a_catalogue(train, tmp_path, cli):
    for name, (text, _) in PAIRS.items():
        write(tmp_path / "data" / name, text)
    files = {"data.train": tmp_path / "data", "data.valid": tmp_path / "data", "data.target": "de"}
    run = train("transformer", files)
    output = tmp_path / "filled.po"
    command = "translate", run.path, "--input", tmp_path / "data/x.po"
    assert "with --output" in cli(*command, status=2).err
    assert "with --output" in cli(*command, "--output", "-", status=2).err
    assert "--json is for text" in cli(*command, "--output", output, "--json", status=2).err
    assert "filled in 3 entries" in cli(*command, "--output", output).err
    assert not polib.pofile(output).untranslated_entries()
    if shutil.which("msgfmt"):
        output.write_text(output.read_text().replace("#, fuzzy, ", "#, "))  # so that it checks them
        subprocess.run(["msgfmt", "--check", "-o", tmp_path / "x.mo", output], check=True)

    assert seqloom.load(run).translate_file(tmp_path / "data/x.xlf", tmp_path / "filled.xlf") == 2
    target = etree.parse(tmp_path / "filled.xlf").find(".//{*}trans-unit[@id='3']/{*}target")
    assert [child.get("id") for child in target] == ["2", "3"]
    assert "".join(target.itertext()).count("{{ n }}") == 1
