"""Catalogues and memories as tools write them: every pair comes back, and every gap is filled."""

import codecs
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import polib
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree
from support import bracketed, fill

from seqloom import InputError
from seqloom.api.training import check
from seqloom.formats.catalogues import read_pairs

pytestmark = pytest.mark.quick

WORDS = st.sampled_from(
    ["Tür", "ça", 'a "b"', "1\u00a0%s", "<i>", "&amp;", "c:\\n", "#, d", "]]>e"]
)
TEXTS = st.lists(WORDS, min_size=1, max_size=3).map(" ".join)
ENTRIES = st.lists(st.tuples(TEXTS, TEXTS, st.sampled_from(["done", "draft", "empty"])), max_size=5)
ENTRIES = ENTRIES.map(lambda own: [("open", "auf", "done"), *((x, f"{y}.", z) for x, y, z in own)])
NEWLINES = st.sampled_from(["\n", "\r\n"])
REVIEW = 'state="needs-review-translation" state-qualifier="mt-suggestion"'


def read(name, content):
    """Return a file's pairs, and how many entries were left out."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        left_out = []
        pairs = read_pairs(str(path), "en", "de", left_out.append)
        return [(source.text, target.text) for _, source, target in pairs], len(left_out)


def outcome_of(entries):
    pairs = [(source, target) for source, target, state in entries if state == "done"]
    return pairs, len(entries) - len(pairs)


def as_xml(draw, text):
    forms = [escape(text), escape(text).encode("ascii", "xmlcharrefreplace").decode()]
    return draw(st.sampled_from([*forms, f"<![CDATA[{text.replace(']]>', ']]]]><![CDATA[>')}]]>"]))


def saved_as_xml(draw, body):
    declared, encoding = draw(
        st.sampled_from(
            [("", "utf-8"), ("utf-8", "utf-8-sig"), ("UTF-16",) * 2, ("windows-1252",) * 2]
        )
    )
    prolog = f'<?xml version="1.0" encoding="{declared}"?>\n<!-- x -->\n' if declared else ""
    return (prolog + body).replace("\n", draw(NEWLINES)).encode(encoding)


def sentence(number, text=""):
    return f'<mrk mtype="seg" mid="{number}"' + (f">{text}</mrk>" if text else "/>")


def xliff_1(units, header=""):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:sdl="urn:s" xmlns:mq="MQXliff" '
        'version="1.2">\n<file original="f" source-language="en-US" target-language="de-DE">'
        f"{header}<body>\n{units}</body></file></xliff>"
    )


def xliff_2(units):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.1" srcLang="en" '
        f'trgLang="de">\n<file id="f">{units}</file></xliff>'
    )


def tmx(units, original="en-US"):
    return f'<tmx version="1.4">\n<header srclang="{original}"/><body>\n{units}</body></tmx>'


def memory_of(source, target):
    sides = ("en-US", source), ("de-DE", target)
    variants = "".join(f'<tuv xml:lang="{x}"><seg>{y}</seg></tuv>' for x, y in sides)
    return tmx(f"<tu>{variants}</tu>").encode()


@given(ENTRIES, st.data())
def test_po(entries, data):
    draw = data.draw
    charset = draw(st.sampled_from(["UTF-8", "utf8", "ISO-8859-1", "iso8859-15", "CP1252"]))

    def field(keyword, text):
        signs = [polib.escape(sign) for sign in text]
        if draw(st.booleans()):
            as_bytes = [[f"\\{x:03o}" for x in sign.encode(charset)] for sign in text]
            signs = [
                y for x, z in zip(signs, as_bytes, strict=True) for y in ([x] if x.isascii() else z)
            ]
        cut = draw(st.integers(0, len(signs)))
        gap = draw(st.sampled_from(["", '" "', '""', '"\n"', '" \n  "']))
        return f'{keyword} "{"".join(signs[:cut])}{gap}{"".join(signs[cut:])}"\n'

    content_type = draw(st.sampled_from(["text/plain; charset=", "text/plain;charset="])) + charset
    texts = ['msgid ""\n' + field("msgstr", f"Language: de\nContent-Type: {content_type}\n")]
    for number, (source, target, state) in enumerate(entries):
        comments = draw(st.sampled_from(["", "#. Content-Type: a; charset=KOI8-R\n#: a.c:1\n"]))
        flags = draw(st.sampled_from(["#, fuzzy\n", '#,c-format,fuzzy\n#| msgid "a"\n']))
        texts.append(
            comments
            + flags * (state == "draft")
            + field("msgctxt", str(number))
            + field("msgid", source)
            + field("msgstr", target * (state != "empty"))
        )
    text = draw(st.sampled_from(["", "\n"])).join([*texts, '#~ msgid "a"\n#~ msgstr "b"'])
    content = text.replace("\n", draw(NEWLINES)).encode(charset)
    assert read("x.po", content) == outcome_of(entries)
    if shutil.which("msgcat"):
        words = ["msgcat", "--width=20", "--to-code=UTF-8", "-"]
        again = subprocess.run(words, input=content, capture_output=True, check=False)
        assert again.returncode or read("x.po", again.stdout) == outcome_of(entries)


@pytest.mark.parametrize(
    ("charset", "text"), [("Shift_JIS", "表示"), ("BIG5", "功能"), ("KOI8-R", "Дом")]
)
def test_po_in_other_charsets(charset, text):
    po = f'msgid ""\nmsgstr "Content-Type: text/plain; charset={charset}"\n'
    po += f'msgid "a"\nmsgstr "{text}"'
    assert read("x.po", po.encode(charset)) == ([("a", text)], 0)
    assert read("x.po", codecs.BOM_UTF8 + po.encode()) == ([("a", text)], 0)


def test_only_a_header_declares_a_charset_and_it_must_be_true():
    message = 'msgid "Content-Type: text/html; charset=ISO-8859-1"\nmsgstr "Tür"\n'
    assert read("x.po", message.encode())[0][0][1] == "Tür"
    header = 'msgid ""\nmsgstr "Content-Type: text/plain; charset=ISO-8859-1"\n'
    with pytest.raises(InputError, match="line 4: .*TÃ¼r.* in ISO8859-1, .*Tür.* in UTF-8"):
        read("x.po", (header + message).encode())


@given(ENTRIES, st.data())
def test_xliff_1(entries, data):
    marks = {
        "done": [("", ""), ("", 'state="final"'), ('mq:status="ManuallyConfirmed"', REVIEW)],
        "draft": [
            ("", REVIEW),
            ("", 'state-qualifier="fuzzy-match"'),
            ('mq:status="MachineTranslated"', ""),
            ('mq:status="PartiallyEdited"', ""),
        ],
        "empty": [("", ""), ("", 'state="new"'), ('mq:status="NotStarted"', "")],
    }
    others = [
        "",
        "<note>a</note><alt-trans><source>a</source><target>b</target></alt-trans>",
        '<mq:minorversions><mq:historical-unit mq:status="Proofread"/></mq:minorversions>',
    ]
    units = ""
    for source, target, state in entries:
        of_unit, of_target = data.draw(st.sampled_from(marks[state]))
        if state == "empty":
            target = source if of_unit or of_target else ""
        unit = (
            f'<trans-unit id="1" {of_unit}>\n <source>{as_xml(data.draw, source)}</source>\n'
            f" <target {of_target}>{as_xml(data.draw, target)}</target>"
            f"{data.draw(st.sampled_from(others))}</trans-unit>\n"
        )
        units += data.draw(st.sampled_from([unit, f"<group>{unit}</group>"]))
    assert_read_and_filled(saved_as_xml(data.draw, xliff_1(units)), entries)


@given(st.lists(ENTRIES, min_size=1, max_size=2), st.data())
def test_xliff_2(paragraphs, data):
    states = {"done": ["", 'state="reviewed"'], "draft": ['state="initial"'], "empty": [""]}
    units = ""
    for entries in paragraphs:
        segments = (
            f"<segment {data.draw(st.sampled_from(states[state]))}>"
            f"<source>{as_xml(data.draw, source)}</source>"
            + f"<target>{as_xml(data.draw, target)}</target>" * (state != "empty")
            + "</segment>"
            for source, target, state in entries
        )
        units += f'<unit id="1">{"<ignorable><source> </source></ignorable>".join(segments)}</unit>'
    entries = [entry for own in paragraphs for entry in own]
    assert_read_and_filled(saved_as_xml(data.draw, xliff_2(units)), entries)


@given(st.lists(ENTRIES, min_size=1, max_size=2), st.data())
def test_sdlxliff(paragraphs, data):
    statuses = {
        "done": ['conf="Translated"', 'conf="ApprovedSignOff" locked="true" origin="source"'],
        "draft": ['conf="Draft" origin="tm"', 'conf="RejectedTranslation"'],
        "empty": ["", 'conf="Draft" origin="source"'],
    }
    units = '<trans-unit translate="no"><source><x id="1"/></source></trans-unit>'
    for entries in paragraphs:
        sources, targets, definitions = [], [], ""
        for number, (source, target, state) in enumerate(entries):
            name = data.draw(st.sampled_from([str(number), f"{number} a"]))
            status = data.draw(st.sampled_from(statuses[state]))
            if state == "empty":
                target = source if status else ""
            for side, text in (sources, source), (targets, target):
                side.append(sentence(name.replace(" ", "_x0020_"), escape(text)))
            definitions += (
                f'<sdl:seg id="{name}" {status}><sdl:prev-origin origin="source"/></sdl:seg>'
            )
        around = data.draw(st.sampled_from(["{}", '<x id="9"/><g id="1">{}</g> ']))
        source, target = (around.format(" ".join(side)) for side in (sources, targets))
        units += (
            f"<trans-unit><source>{re.sub('</?mrk.*?>', '', source)}</source><seg-source>{source}"
            f"</seg-source><target>{target}</target><sdl:seg-defs>{definitions}</sdl:seg-defs>"
            "</trans-unit>\n"
        )
    entries = [entry for own in paragraphs for entry in own]
    assert_read_and_filled(saved_as_xml(data.draw, xliff_1(units)), entries)


def assert_read_and_filled(content, entries):
    """An empty entry is filled from a finished one with its source, or else by the model."""
    assert read("x.xlf", content) == outcome_of(entries)
    known = {x: [y for own, y, z in entries if (own, z) == (x, "done")] for x, _, _ in entries}
    wanted = [
        (x, known[x][0], "done" if len(set(known[x])) == 1 else "draft")
        if state == "empty" and known[x]
        else (x, y, state)
        for x, y, state in entries
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "x.xlf")).write_bytes(content)
        assert fill(path, path) == sum(state == "empty" for _, _, state in entries)
        assert fill(path, path) == 0
        assert read("x.xlf", path.read_bytes()) == outcome_of(wanted)
        targets = etree.parse(path).xpath(
            "//*[local-name() = 'target' and local-name(..) != 'alt-trans']"
        )
    found = ["".join(x.itertext()) for y in targets for x in [*y.iter("{*}mrk")] or [y]]
    assert found == [f"[{x}]" if state == "empty" else y for x, y, state in wanted]


@given(ENTRIES, st.data())
def test_tmx(entries, data):
    attribute = data.draw(st.sampled_from(["xml:lang", "lang"]))
    codes = data.draw(st.sampled_from([("en", "de"), ("EN-US", "DE-DE"), ("en_GB", "de-AT")]))
    units = ""
    for source, target, state in entries:
        sides = [
            (codes[0], source),
            ("fr" if state == "draft" else codes[1], target * (state != "empty")),
        ]
        variants = [
            f'<tuv {attribute}="{code}"><note>a</note><seg>{as_xml(data.draw, text)}</seg></tuv>\n'
            for code, text in data.draw(st.permutations(sides))
        ]
        units += f'<tu>\n<prop type="x-a">b</prop>{"".join(variants)}</tu>\n'
    body = tmx(units, data.draw(st.sampled_from([codes[0], "*all*"])))
    doctype = data.draw(st.sampled_from(["", '<!DOCTYPE tmx SYSTEM "tmx14.dtd">']))
    assert read("x.tmx", saved_as_xml(data.draw, doctype + body)) == outcome_of(entries)


@given(st.permutations(range(3)), st.sampled_from(["x", "code", "type", "i"]), st.booleans())
def test_tags_of_tmx_stay_with_their_words(order, told_by, are_pairs):
    def side(numbers):
        text = ""
        for place, n in enumerate(numbers):
            i = n if told_by == "i" else place
            mark = f'{told_by}="{n + 5}"' if told_by in ("x", "type") else ""
            code = n if told_by == "code" else "{}"
            if are_pairs or told_by == "i":
                text += f'<bpt i="{i}" {mark}>{code}</bpt>w{n}<ept i="{i}">{code}</ept> '
            else:
                text += f"<ph {mark}>{code}</ph>w{n} "
        return text

    ((source, target),), _ = read("x.tmx", memory_of(side(range(3)), side(order)))
    assert target.split() == [source.split()[n] for n in order]
    assert len({word.partition("w")[0] for word in source.split()}) == 3


def test_a_tag_whose_code_was_localised_is_the_same_tag():
    link = '<bpt i="{0}">&lt;a href="/{1}"></bpt>{1}<ept i="{0}">&lt;/a></ept>'
    pairs, _ = read("x.tmx", memory_of(link.format(1, "help"), link.format(2, "Hilfe")))
    assert pairs == [("<bpt1/>help<ept1/>", "<bpt1/>Hilfe<ept1/>")]


def test_marked_text_is_trained_on_as_it_reads():
    unit = (
        '<trans-unit><source>Use <mrk mtype="protected">Acme</mrk></source><target>Nutze '
        '<mrk mtype="x-sdl-deleted">nie </mrk><mrk mtype="x-sdl-added">Acme</mrk></target>'
        '</trans-unit><trans-unit><source><x id="1"/></source><target><x id="1"/></target>'
        "</trans-unit>"
    )
    assert read("x.xlf", xliff_1(unit).encode()) == ([("Use Acme", "Nutze Acme")], 1)


def filled(text, tmp_path, translate=bracketed):
    """Return the contents of the targets once they are filled in."""
    (path := tmp_path / "x.xlf").write_text(text)
    fill(path, path, translate)
    return re.findall("<target.*?>(.*?)</target>", path.read_text())


@pytest.mark.parametrize(
    "wanted",
    [
        '<g id="1">[a]</g>',
        ' <g id="1"><pc id="2"> [a <ph id="3"/>]</pc></g> ',
        '<bpt id="1">b</bpt>[a]<ept id="1">b</ept>',
        '<sc id="1"/><mrk id="2">[a]</mrk><ec startRef="1"/>',
        '<x id="START_LINK"/>[a]<x id="CLOSE_LINK"/>',
        '[<g id="1">a</g> <g id="2">b</g>]',
        '[<x id="1"/> a <x id="2"/>]',
    ],
)
def test_a_text_inside_one_tag_is_translated_without_it(wanted, tmp_path):
    unit = f"<trans-unit><source>{re.sub('[][]', '', wanted)}</source></trans-unit>"
    assert filled(xliff_1(unit), tmp_path) == [wanted]


@pytest.mark.parametrize(
    "wanted",
    [
        ['USE <sm id="m" translate="no"/>acme <pc id="1">cloud</pc><em startRef="m"/> NOW'],
        ['USE <sm id="m" translate="no"/>acme.', "all", 'cloud<em startRef="m"/> NOW', "TOO"],
        ['<sm id="m" translate="no"/>a <sm id="n"/>b<em startRef="n"/> c<em startRef="m"/> D'],
        ['A <mrk id="m" translate="no">b <mrk id="n" translate="yes">C</mrk> d</mrk> E'],
        ['<mrk id="m" translate="no">acme</mrk>'],
        ['A <sm id="m" type="comment"/>B<em startRef="m"/> <!-- c -->D'],
    ],
)
def test_text_that_is_marked_as_not_to_be_translated_stays(wanted, tmp_path):
    def shout(lines):
        return [re.sub("(?:^|>)[^<]*", lambda text: text[0].upper(), line) for line in lines]

    sources = (re.sub(r"\b[A-Z]+\b", lambda word: word[0].lower(), text) for text in wanted)
    unit = "".join(f"<segment><source>{source}</source></segment>" for source in sources)
    assert filled(xliff_2(f'<unit id="1">{unit}</unit>'), tmp_path, shout) == wanted


SOURCES = f"{sentence(1, 'A.')} {sentence(2, 'B.')}"


@pytest.mark.parametrize(
    ("target", "locked", "wanted"),
    [
        (None, 0, f"{sentence(1, '[A.]')} {sentence(2, '[B.]')}"),
        ("", 2, f"{sentence(1, '[A.]')} {sentence(2)}"),
        (f"{sentence(1)} {sentence(2)}", 1, f"{sentence(1)} {sentence(2, '[B.]')}"),
        (f"{sentence(2)}{sentence(1, 'X.')}", 0, f"{sentence(2, '[B.]')}{sentence(1, 'X.')}"),
        (sentence(1, "X."), 0, f"{sentence(1, 'X.')} {sentence(2, '[B.]')}"),
        (sentence(2, "Y."), 0, f"{sentence(1, '[A.]')} {sentence(2, 'Y.')}"),
        ("X. Y.", 0, "X. Y."),
        (f"X.{sentence(1)} Y.{sentence(2)}", 0, f"X.{sentence(1)} Y.{sentence(2)}"),
    ],
)
def test_each_sentence_is_filled_in_alone(target, locked, wanted, tmp_path, caplog):
    unit = (
        f"<trans-unit><source>A. B.</source><seg-source>{SOURCES}</seg-source>"
        + f"<target>{target}</target>" * (target is not None)
        + f'<sdl:seg-defs><sdl:seg id="{locked}" locked="true"/></sdl:seg-defs>' * bool(locked)
        + "</trans-unit>"
    )
    assert filled(xliff_1(unit), tmp_path) == [wanted]
    assert ("locked or marked as finished: 1 (line 3)" in caplog.text) == bool(locked)


def test_a_half_done_unit_does_not_replace_the_output_that_was_filled_from_it(tmp_path):
    unit = f"<source>{SOURCES}</source><target>{sentence(1, 'X.')} {sentence(2)}</target>"
    (path := tmp_path / "x.xlf").write_text(xliff_1(f"<trans-unit>{unit}</trans-unit>"))
    output = tmp_path / "out.xlf"
    assert fill(path, output) == 1
    output.write_text(edited := output.read_text().replace("[B.]", "Y."))
    assert (fill(path, output), output.read_text()) == (0, edited)


def test_a_code_that_stands_before_the_targets_sentence_is_not_doubled(tmp_path):
    code = '<x id="1"/>'
    unit = (
        f"<trans-unit><source>{code}A.</source><seg-source>{sentence(1, code + 'A.')}</seg-source>"
        f'<target>{code}{sentence(1)}</target><sdl:seg-defs><sdl:seg id="1"/></sdl:seg-defs>'
        "</trans-unit>"
    )
    assert filled(xliff_1(unit), tmp_path) == [code + sentence(1, "[A.]")]
    assert '<sdl:seg id="1" conf="Draft" origin="mt"/>' in (tmp_path / "x.xlf").read_text()


def test_tags_around_nothing_are_no_text_and_no_segmentation(tmp_path):
    sides = '<source> <g id="1"/></source>', "<source>a</source><seg-source/>"
    units = "".join(f"<trans-unit>{side}</trans-unit>" for side in sides)
    assert filled(xliff_1(units), tmp_path) == ["[a]"]


def test_an_embedded_file_may_be_large(tmp_path):
    header = f"<header><skl><internal-file>{'QUJD' * 2_600_000}</internal-file></skl></header>"
    text = xliff_1("<trans-unit><source>a</source></trans-unit>", header)
    assert filled(text, tmp_path) == ["[a]"]
    assert header in (tmp_path / "x.xlf").read_text()


@pytest.mark.parametrize("name", ["x.xlf", "x.tmx"])
@pytest.mark.parametrize("use", ['<a b="&e9;"/>', "&e9;"])
def test_entities_that_multiply_are_refused(name, use):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    body = xliff_1(use) if name == "x.xlf" else tmx(f"<tu>{use}</tu>")
    with pytest.raises(InputError, match="entity"):
        read(name, f'<!DOCTYPE x [<!ENTITY e0 "abc">{entities}]>{body}'.encode())


def test_tags_may_be_nested_deeply():
    text = "<hi>" * 1500 + "a" + "</hi>" * 1500
    assert read("x.tmx", memory_of(" " * 40_000 + text, "b"))[0][0][0].strip() == "a"


def test_what_is_left_out_of_training_is_counted_every_time(tmp_path, caplog):
    entries = (f'msgid "dog {n}"\nmsgstr "{"Hund" * (n > 1)}"\n' for n in range(30))
    (path := tmp_path / "de.po").write_text("".join(entries))
    for _ in range(2):
        caplog.clear()
        check("gnmt", {"data.train": path})
        assert "having no finished translation: 2 (de.po, line 1, 3)" in caplog.text
