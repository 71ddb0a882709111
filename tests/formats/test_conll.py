"""Reading CoNLL's columns and CoNLL-U."""

import gzip

import pytest
from corpora import write_lines

from seqloom import InputError
from seqloom.tasks.encoder.labels.settings import WordDataSettings
from seqloom.tasks.encoder.labels.tagged_files import find_tagged_files

pytestmark = pytest.mark.quick

EXPECTED = [(["#", "New", "York"], ["O", "B-LOC", "I-LOC"]), (["#tag", ",", '"'], ["O", "O", "O"])]
CLEAN = '#\tO\nNew\tB-LOC\nYork\tI-LOC\n\n#tag\tO\n,\tO\n"\tO\n'
FORMS = {
    "clean": CLEAN,
    "spaces": CLEAN.replace("\t", "  "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "breaks of one tab": "\n\n" + CLEAN.replace("\n\n", "\n\t\n \n") + "\n\n",
    "a title and a header": "Our corpus\n\nWord\tNER_Tag\n" + CLEAN,
    "columns that a header swaps": 'Tag|Token\nO|#\nB-LOC|New\nI-LOC|York\n\nO|#tag\nO|,\nO|"\n',
    "a spreadsheet": '#,O\nNew,B-LOC\nYork,I-LOC\n,\n#tag,O\n",",O\n"""",O\n',
    "a header again": "word\tentity\n" + CLEAN.replace("\n\n", "\n\nword\tentity\n"),
    "entities after parts of speech": "word\tpos\tentity\n" + CLEAN.replace("\t", "\tNN\t"),
    "a space after the separator": CLEAN.replace("\t", " | "),
    "remarks as wide as the rows": "# id 7\tdomain=en\n" + CLEAN.replace("\t", " _ _ "),
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + CLEAN.replace("\t", " NN I-NP "),
    "pandas' tabs": "token\ttag\n" + CLEAN.replace('"', '""""'),
    "a header of other names": "Word\tGold\n" + CLEAN,
    "notes on a few words": "word\ttag\tnote\n" + CLEAN.replace("B-LOC", "B-LOC\tsure"),
    "chunks, and no header": CLEAN.replace("\t", "\tB-NP\t"),
    "numbers and remarks": "# id = 1\n1\t#\tO\n2\tNew\tB-LOC\n3\tYork\tI-LOC\n\n"
    '# id = 2\n1\t#tag\tO\n2\t,\tO\n3\t"\tO\n',
}
TREEBANK = [
    "# text = moo 10 000",
    "1-2\tmoo\t_\t_\t_\t_\t_\t_\t_\t_",
    "1\tmu\tmu\tPRON\tP\t_\t0\troot\t_\t_",
    "2\ta\ta\tAUX\tINFL\t_\t1\taux\t_\t_",
    "2.1\tgone\t_\tVERB\t_\t_\t_\t_\t_\t_",
    "3\t10 000\t_\tNUM\tN\t_\t1\tobj\t_\t_",
]


def read(path, columns=None):
    files = find_tagged_files(str(path), WordDataSettings(columns=columns))
    return [tuple(example) for file in files for _, example in file.read()]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sentences(form, tmp_path):
    (tmp_path / "train.txt").write_bytes(FORMS[form].encode())
    assert read(tmp_path / "train.txt") == EXPECTED


@pytest.mark.parametrize("name", ["a.conllu.gz", "a.txt.gz"])
def test_conll_u_gives_upos_without_ranges_and_empty_nodes(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress("\n".join(TREEBANK).encode()))
    assert read(tmp_path / name) == [(["mu", "a", "10 000"], ["PRON", "AUX", "NUM"])]
    assert read(tmp_path / name, "XPOS")[0][1] == ["P", "INFL", "N"]
    assert read(tmp_path / name, "3,deprel") == [(["mu", "a", "_"], ["root", "aux", "obj"])]


@pytest.mark.parametrize(
    ("header", "ids"),
    [
        ("sentence_id,words,labels", ["0", "0", "1", "1", "2"]),
        ("Sentence #,Word,Tag", ["Sentence: 1", "", "Sentence: 2", "", "Sentence: 3"]),
        ("doc_id,sent_id,token,ner", ["a,1", "a,1", "a,2", "a,2", "b,2"]),
        (",sentence,token,tag", ["0,Anna lives", "1,Anna lives", "2,T", "3,T", "4,Go"]),
        ("id,word,label", ["7", "7", "8", "8", "9"]),
        ("token_id,word,label", ["1", "2", "1", "2", "1"]),
        ("", ["s1", "s1", "s2", "s2", "s3"]),
        ("", ["0,0", "0,1", "1,0", "1,1", "2,0"]),
    ],
)
def test_ids_part_sentences_where_no_empty_line_does(header, ids, tmp_path):
    words = ["Anna,B-PER", "lives,O", "Tom,B-PER", "sings,O", "Go,O"]
    path = write_lines(tmp_path / "a.csv", [header, *map(",".join, zip(ids, words, strict=True))])
    assert read(path) == [
        (["Anna", "lives"], ["B-PER", "O"]),
        (["Tom", "sings"], ["B-PER", "O"]),
        (["Go"], ["O"]),
    ]


@pytest.mark.parametrize("name", ["a.tsv", "a.iob2"])
@pytest.mark.parametrize("header", ["#\thttp://a.org\t[2020]", "n\tword\touter\tinner"])
@pytest.mark.parametrize("inner", [["O", "B-LOC", "O"], ["O", "O", "O"]])
@pytest.mark.parametrize("order", [1, -1])
def test_of_nested_entities_the_outer_are_read(name, header, inner, order, tmp_path):
    words, outer = ["Uni", "Kiel", "lehrt"], ["B-ORG", "I-ORG", "O"]
    rows = zip("123", words, *[outer, inner][::order], strict=True)
    assert read(write_lines(tmp_path / name, [header, *map("\t".join, rows)])) == [(words, outer)]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("B-ORG E-ORG O O O", "S-LOC"), ("ORG ORG O O O", "LOC"), ("I-a I-a O O 0", "I-b")],
)
def test_nested_entities_may_have_any_scheme_and_a_stray_tag(outer, inner, tmp_path):
    rows = zip("abcde", outer.split(), ["O", inner, "O", "O", "O"], strict=True)
    lines = [*map(" ".join, rows), "", "f O O"]
    assert read(write_lines(tmp_path / "a.txt", lines))[0][1] == outer.split()


def test_data_columns_decides_between_entities_that_are_not_nested(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["Kiel B-LOC B-city", "is O O"])
    with pytest.raises(InputError, match="'B-city', 'O', set data.columns=3; .*columns=2"):
        read(path)
    assert read(path, "2") == [(["Kiel", "is"], ["B-LOC", "O"])]


@pytest.mark.parametrize(("column", "outside"), [("NE", "O"), ("OWN:NAMES", "_")])
def test_conll_u_plus_names_its_own_columns(column, outside, tmp_path):
    lines = [f"# global.columns = ID FORM {column} UPOS", "1-2\tal\t_\t_", f"1\ta\t{outside}\tADP"]
    path = write_lines(tmp_path / "a.conllup", [*lines, "2\tmar\tB-LOC\tNOUN"])
    assert read(path) == [(["a", "mar"], ["O", "B-LOC"])]
    assert read(path, "upos") == [(["a", "mar"], ["ADP", "NOUN"])]


def test_ranges_are_skipped_in_a_treebank_cut_down_to_some_columns(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["1-2\tal\t_", "1\ta\tADP", "2\tel\tDET"])
    assert read(path) == [(["a", "el"], ["ADP", "DET"])]


def test_an_underscore_in_conll_u_is_no_label(tmp_path, caplog):
    unlabelled = "1\tso" + "\t_" * 8
    path = write_lines(tmp_path / "a.conllu", [*TREEBANK, unlabelled, "", unlabelled])
    assert read(path) == [(["mu", "a", "10 000", "so"], ["PRON", "AUX", "NUM", ""])]
    assert "words without a label: 2 (line 7, 9)" in caplog.text
    assert read(path, "feats")[1] == (["so"], ["_"])


def test_notes_after_the_tags_are_passed_over_and_the_columns_are_said(tmp_path, caplog):
    path = write_lines(tmp_path / "a.iob2", ["1\tOslo\tB-LOC\t-\tfirst", "2\tis\tO\t-\t-"])
    assert read(path) == [(["Oslo", "is"], ["B-LOC", "O"])]
    assert "column 2 as the words, and column 3 as the labels ('B-LOC', 'O')" in caplog.text


def test_of_a_treebanks_folder_only_conll_u_is_read(tmp_path):
    write_lines(tmp_path / "train.conllu", TREEBANK)
    write_lines(tmp_path / "README.md", ["About this treebank"])
    assert len(read(tmp_path)) == 1


@pytest.mark.parametrize(
    ("name", "lines", "columns", "message"),
    [
        ("a.conll", ["a\tO", "b\tO", "c", "d\tO"], None, "line 3: expected 2 columns, found 1"),
        ("a.conllu", [*TREEBANK, "4\tb\tb\tX"], None, "line 7: expected 10 columns, found 4"),
        ("a.txt", ["Plain prose, this is.", "And more", "Yes"], None, "not in CoNLL"),
        ("a.csv", ["sent,word,tag", "1,a,", "1,b,"], None, "line 2: the word has no label"),
        ("a.csv", ["sentence_id,word", "1,a"], None, "no labels after its words"),
        ("a.conll", ["", "# nothing"], None, "has no words"),
        ("a.conll", ["a\tO"], "3", "no column 3 for data.columns, but only 1 to 2"),
        ("a.conllu", TREEBANK, "ner", "no column ner .* only id, form"),
    ],
)
def test_faults_are_named(name, lines, columns, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_lines(tmp_path / name, lines), columns)
