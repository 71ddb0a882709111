"""A table that is filled gains its new cells, and loses nothing."""

import csv
import io
import json
import tracemalloc
import zipfile
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.worksheet.table import Table
from support import needs_posix

from seqloom import InputError
from seqloom.formats.tables import Columns, read_every_row
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers import fill_table, write_table
from seqloom.formats.text import COMPRESSIONS, open_bytes

pytestmark = pytest.mark.quick

TYPES = {"guess": str, "p": float}
RISKY = ["=1+1", "+49", "-x", "@a", "007"]


def survey(path, encoding="utf-8", chosen=None):
    layout = Layout()
    columns = Columns({"text": ["text"]})
    return layout, list(read_every_row(str(path), encoding, columns, chosen, layout))


def fill(path, output=None, label="X", types=TYPES, **how):
    layout, rows = survey(path, **how)
    cells = dict(zip(types, [label, 0.5], strict=False))
    fill_table(layout, output or path, types, ((x.line, cells) for x in rows if x.cells[0]))
    return output or path


def filled(folder, name, text, encoding="utf-8", **how):
    (path := folder / name).write_bytes(text.encode(encoding))
    return fill(path, encoding=encoding, **how).read_bytes().decode(encoding)


def save_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return book


def sheet_values(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


WORDS = st.text("ab é\u0301ß0=+,;|\t\n\"'", max_size=8)
ROWS = st.lists(st.tuples(st.from_regex(r"0\d\d", fullmatch=True), WORDS, WORDS), min_size=1)


@given(
    ROWS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    st.sampled_from(["", *COMPRESSIONS]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_cell_of_delimited_text_survives(
    tmp_path_factory, rows, separator, end, encoding, compression, quoting
):
    def line(cells):
        text = io.StringIO()
        csv.writer(text, delimiter=separator, quoting=quoting).writerow(cells)
        return text.getvalue().removesuffix("\r\n")

    # The row with a quoted separator settles that the quotes are a spreadsheet's.
    table = [("id", "text", "note"), ("1", f"a{separator}b", ""), *rows]
    content = "".join(line(row) + end for row in table).encode(encoding)
    path = tmp_path_factory.mktemp("table") / f"a.csv{compression}"
    path.write_bytes(COMPRESSIONS[compression].compress(content) if compression else content)
    with open_bytes(fill(path, types={"guess": str}, encoding=encoding, chosen=["text"])) as stream:
        result = stream.read()
    added = [line(["guess"]), *(line(["X"]) if row[1].strip() else "" for row in table[1:])]
    lines = (line(row) + separator + new + end for row, new in zip(table, added, strict=True))
    assert result == "".join(lines).encode(encoding)


@given(ROWS, st.sampled_from([".jsonl", ".json", ".xlsx", ".parquet"]))
def test_every_cell_of_a_typed_table_survives(tmp_path_factory, rows, suffix):
    path = tmp_path_factory.mktemp("table") / f"a{suffix}"
    records = [{"id": key, "text": f" {x}".rstrip() or None, "note": f"{y} "} for key, x, y in rows]
    for record in records:
        record["note"] = record["note"].replace("=", "")  # openpyxl would write a formula
    if suffix == ".xlsx":
        save_workbook(path, [list(records[0]), *(list(x.values()) for x in records)])
        names, *values = sheet_values(fill(path, chosen=["text"]))
        result = [dict(zip(names, row, strict=True)) for row in values]
    elif suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=3)
        result = pq.read_table(fill(path, chosen=["text"])).to_pylist()
    elif suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
        result = json.loads(fill(path, chosen=["text"]).read_bytes())
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        result = list(map(json.loads, fill(path, chosen=["text"]).read_bytes().splitlines()))
    new = {"guess": "X", "p": 0.5}
    assert result == [x | (new if x["text"] else dict.fromkeys(new)) for x in records]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.csv", "id,text\r1, a \r2,b", "id,text,guess,p\r1, a ,X,0.5\r2,b,X,0.5"),
        (
            "a.csv",
            'id,text\r1,"a\nb"\r2,c\r3,d\r',
            'id,text,guess,p\r1,"a\nb",X,0.5\r2,c,X,0.5\r3,d,X,0.5\r',
        ),
        (
            "a.csv",
            "sep=;\nTickets\n\nid;text\r\n1;a\n\n;\nid;text\n2;b;;;;\n",
            "sep=;\nTickets\n\nid;text;guess;p\r\n1;a;X;0,5\n\n;;;\nid;text;guess;p\n2;b;X;0,5;;\n",
        ),
        ("a.csv", "text,id\na\nb,2\n", "text,id,guess,p\na,,X,0.5\nb,2,X,0.5\n"),
        ("a.csv", "text;n\na;1.5\n", "text;n;guess;p\na;1.5;X;0.5\n"),
        ("a.tsv", "text\tn\na\t1.234,5\n", "text\tn\tguess\tp\na\t1.234,5\tX\t0,5\n"),
        ("a.tsv", "text\tn\na\t1,234\n", "text\tn\tguess\tp\na\t1,234\tX\t0.5\n"),
        ("a.csv", 'text,n\na,"0,125"\n', 'text,n,guess,p\na,"0,125",X,"0,5"\n'),
        ("a.tsv", 'text\tn\n"a" b\t1\n', 'text\tn\tguess\tp\n"a" b\t1\tX\t0.5\n'),
        ("a.csv", 'text\n"a, b"\n\nc\n', 'text,guess,p\n"a, b",X,0.5\n\nc,X,0.5\n'),
        ("a.csv", '\ufeffa, b\nc "d"\n', '\ufeff"a, b",X,0.5\n"c ""d""",X,0.5\n'),
        ("a.tsv", "a, b\nc\n", "a, b\tX\t0.5\nc\tX\t0.5\n"),
        ("a.csv", "id,text\n", "id,text,guess,p\n"),
        ("a.csv", "", ""),
        ("a.json", "[]", "[]"),
        (
            "a.jsonl",
            '\ufeff{"text":"\\u00e9","n":1.10} \r\n\n{"text":null}',
            '\ufeff{"text":"\\u00e9","n":1.10, "guess": "X", "p": 0.5} \r\n\n'
            '{"text":null, "guess": null, "p": null}',
        ),
        (
            "a.json",
            '{"v": [1], "data": [{\n  "text": "}"\n}, {}]}',
            '{"v": [1], "data": [{\n  "text": "}",\n  "guess": "X",\n  "p": 0.5\n}, '
            '{"guess": null, "p": null}]}',
        ),
        ("a.json", '[["a"], ["a"]]', '[["a", "X", 0.5], ["a", "X", 0.5]]'),
    ],
)
def test_text_keeps_its_form(name, before, after, tmp_path):
    assert filled(tmp_path, name, before) == after
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_only_the_empty_cells_of_a_column_are_filled(tmp_path):
    how = {"types": {"Guess": str}, "chosen": ["text"]}
    text = filled(tmp_path, "a.csv", 'text,guess,n\n"a,",mine,1\nb,"",2\n', **how)
    assert text == 'text,guess,n\n"a,",mine,1\nb,X,2\n'
    records = [{"text": "a", "guess": "mine", "n": 1}, {"text": "b", "guess": None, "n": 2}]
    expected = [records[0], records[1] | {"guess": "X"}]
    assert filled(tmp_path, "a.json", json.dumps(records), **how) == json.dumps(expected)
    pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "a.parquet")
    assert pq.read_table(fill(path, **how)).to_pylist() == expected
    save_workbook(
        path := tmp_path / "a.xlsx", [list(records[0]), *(list(x.values()) for x in records)]
    )
    assert sheet_values(fill(path, **how))[1:] == [list(x.values()) for x in expected]


@pytest.mark.parametrize("label", [*RISKY, "-1", "1", "#N/A", " a\x01_x0041_"])
def test_text_stays_text_in_a_spreadsheet(label, tmp_path):
    written = f"'{label}" if label in RISKY else label
    assert filled(tmp_path, "a.csv", "text\na\n", label=label) == f"text,guess,p\na,{written},0.5\n"
    write_table(tmp_path / "new.csv", TYPES, [{"guess": label, "p": -0.5}])
    assert (tmp_path / "new.csv").read_text() == f"guess,p\n{written},-0.5\n"

    save_workbook(old := tmp_path / "a.xlsx", [["text"], ["a"]])
    write_table(new := tmp_path / "new.xlsx", TYPES, [{"guess": label, "p": 0.5}])
    for path in fill(old, label=label), new:
        *_, text, number = openpyxl.load_workbook(path).active[2]
        assert (text.data_type, number.value) == ("s", 0.5)
        assert survey(path, chosen=["guess"])[1][0].cells == [label.strip()]


def test_a_workbook_keeps_every_other_part(tmp_path):
    rows = [["Tickets"], [], ["day", "text"], [datetime(2020, 1, 2), "a"], [7, None], [8, "b"]]
    book = save_workbook(path := tmp_path / "a.xlsx", rows)
    sheet = book.active
    sheet["B3"].font = sheet["H3"].font = Font(bold=True)
    sheet.add_table(Table(displayName="tickets", ref="A3:B6"))
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 5, 1, 6))
    sheet.add_chart(chart, "K1")
    book.create_sheet("sums")["A1"] = "=1+1"
    book.save(path)
    result = fill(path, tmp_path / "b.xlsx")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result) as new:
        assert old.namelist() == new.namelist()
        changed = {name for name in old.namelist() if old.read(name) != new.read(name)}
    assert changed == {"xl/worksheets/sheet1.xml", "xl/tables/table1.xml"}
    assert [row[:4] for row in sheet_values(result)[2:]] == [
        ["day", "text", "guess", "p"],
        [datetime(2020, 1, 2), "a", "X", 0.5],
        [7, None, None, None],
        [8, "b", "X", 0.5],
    ]
    sheet = openpyxl.load_workbook(result).active
    table = sheet.tables["tickets"]
    assert (table.ref, table.autoFilter.ref, sheet["D3"].font.b) == ("A3:D6", "A3:D6", True)
    assert table.column_names == ["day", "text", "guess", "p"]


def test_new_columns_go_past_formulas_that_have_no_value_yet(tmp_path):
    save_workbook(path := tmp_path / "a.xlsx", [["id", "text"], [1, "a", "=A2"]])
    assert sheet_values(fill(path)) == [
        ["id", "text", None, "guess", "p"],
        [1, "a", "=A2", "X", 0.5],
    ]


def test_a_query_keeps_its_columns_and_an_extension_stays(tmp_path, recwarn):
    book = save_workbook(path := tmp_path / "a.xlsx", [["id", "text"], [1, "a"]])
    book.active.add_table(Table(displayName="query", ref="A1:B2", tableType="queryTable"))
    book.save(plain := tmp_path / "plain.xlsx")
    end = b'<extLst><ext uri="{05C60535-1F16-4fd2-B633-F4F36F0B64E0}"/></extLst></worksheet>'
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</worksheet>", end))
    with zipfile.ZipFile(fill(path)) as result:
        assert result.read("xl/worksheets/sheet1.xml").endswith(end)
        assert b"guess" not in result.read("xl/tables/table1.xml")
    assert not [x for x in recwarn if "will be removed" in str(x.message)]


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "text": pa.array(["a", None]).dictionary_encode(),
        "at": pa.array([1, 2], pa.timestamp("ns", "UTC")),
        "day": [date(2020, 1, 2), None],
        "sum": [Decimal("1.10"), None],
        "more": [{"tags": [1]}, None],
    }
    pq.write_table(
        pa.table(columns, metadata={"by": "me"}), path := tmp_path / "a.pq", compression="zstd"
    )
    before = pq.read_table(path)
    after = pq.read_table(fill(path, label=["a", "b"], types={"guess": list}))
    assert after.drop_columns("guess").equals(before, check_metadata=True)
    assert after["guess"].to_pylist() == [["a", "b"], None]
    assert pq.read_metadata(path).row_group(0).column(0).compression == "ZSTD"


def test_sparks_last_day_survives(tmp_path):
    table = pa.table({"text": ["a"], "until": [datetime(9999, 12, 31)]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert pq.read_table(fill(path))["until"].equals(table["until"])


@pytest.mark.parametrize(
    ("name", "text", "how", "message"),
    [
        ("a.csv", "id,text\n1,é\n", {"encoding": "cp1252", "label": "猫"}, "save it as UTF-8"),
        ("a.tsv", 'text\tn\n"a" b\t1\n', {"label": "a\tb"}, "needs quotation marks"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', {}, 'orient="records"'),
    ],
)
def test_what_cannot_be_written_changes_nothing(name, text, how, message, tmp_path):
    with pytest.raises(InputError, match=message):
        filled(tmp_path, name, text, **how)
    assert [x.read_text(how.get("encoding")) for x in tmp_path.iterdir()] == [text]


def test_a_text_too_long_for_excel_is_refused(tmp_path):
    with pytest.raises(InputError, match="32,767"):
        write_table(tmp_path / "a.xlsx", TYPES, [{"guess": "a" * 40_000}])
    assert not list(tmp_path.iterdir())


@needs_posix
def test_a_table_that_is_saved_during_the_work_is_kept(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n1,a\n")

    def rows():
        (tmp_path / "saved").write_text("id,text\n1,edited\n")
        (tmp_path / "saved").replace(path)
        yield 2, {"guess": "X"}

    fill_table(survey(path)[0], path, TYPES, rows())
    assert (tmp_path / "a.csv.bak").read_text() == "id,text\n1,edited\n"


@pytest.mark.parametrize(
    ("name", "head", "line", "rows"),
    [("a.csv", "id,text\n", "1,%s\n", 20_000), ("a.jsonl", "", '{"text": "%s"}\n', 2000)],
)
def test_a_large_table_is_not_held_in_memory(name, head, line, rows, tmp_path):
    (path := tmp_path / name).write_text(head + line % ("word " * 400) * rows)
    layout = survey(path)[0]
    tracemalloc.start()
    try:
        fill_table(layout, path, TYPES, ((line, {"guess": "X"}) for line in range(1, rows + 2)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert path.read_bytes().count(b"X") == rows
    assert peak < path.stat().st_size / 2
