"""Fuzz the parsers that seqloom has written itself. They may raise nothing but `InputError`.

    pip install atheris
    python tests/fuzz.py kaldi --minutes 10     # --help lists the targets
    python tests/fuzz.py kaldi --replay FILE    # an input that a failed run saved

atheris changes valid files, guided by coverage. Any other exception, ten seconds spent on one
input or a gigabyte of new memory is a fault: the input is saved, and the exit status is 1.
An input's first byte picks the case, and the rest is the content of that case's file.
This needs Linux.
"""

import argparse
import csv
import io
import json
import logging
import os
import random
import re
import resource
import shutil
import struct
import sys
import tempfile
import time
import zipfile
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import atheris
import kaldi_native_io as kaldi
import numpy as np
import openpyxl
import soundfile
from corpora import RATE, tones, utterances, write_archive

# Imported first, so that PyTorch and the kernels, which Numba compiles, are not instrumented.
import seqloom.nn  # noqa: F401

sys.modules.pop("configparser", None)  # so that it is imported anew, and instrumented
INSTRUMENTED = ["seqloom", "configparser"]
with atheris.instrument_imports(include=INSTRUMENTED, enable_loader_override=False):
    from formats.test_documents import DOCUMENTS
    from support import filler_of

    from seqloom import InputError
    from seqloom.formats.arpa import read_arpa
    from seqloom.formats.audio import corpora as layouts
    from seqloom.formats.audio import samples as audio
    from seqloom.formats.audio.segments import RECORDING, TRANSCRIPT, ClipColumns
    from seqloom.formats.catalogues import open_catalogue, read_pairs
    from seqloom.formats.chats import holds_chats, read_chats, read_prompts
    from seqloom.formats.conll import ConllFile, entities, mark_entities
    from seqloom.formats.documents import detect_layout, read_sentences
    from seqloom.formats.kaldi import locations
    from seqloom.formats.kinds import kind_of_lines
    from seqloom.formats.messages.filler import Filler
    from seqloom.formats.messages.memory import Memory
    from seqloom.formats.tables import Columns, read_every_row, read_table
    from seqloom.formats.tables import labels as label_cells
    from seqloom.formats.tables.delimited import table_rows
    from seqloom.formats.tables.header import Layout
    from seqloom.formats.tables.pairs import PairColumns
    from seqloom.formats.tables.texts import label_columns
    from seqloom.formats.tables.writers import fill_table
    from seqloom.formats.tagged_records import TaggedRecords
    from seqloom.formats.text import read_lines
    from seqloom.formats.translatable import open_document
    from seqloom.settings.resolve import resolve
    from seqloom.settings.toml import read_toml
    from seqloom.tasks.speech.acoustic.alignments import (
        SpeakerStatistics,
        find_aligned,
        read_features,
    )
    from seqloom.tasks.speech.acoustic.cfg import read_cfg
    from seqloom.tasks.speech.acoustic.settings import AcousticSettings
    from seqloom.tasks.translation.settings import TransformerSettings
    from seqloom.tasks.translation.text.masks import Masked
    from seqloom.tasks.translation.text.paragraphs import Splitter
    from seqloom.tasks.translation.text.span_rules import current_span_rules
    from seqloom.tasks.translation.text.statistics import CorpusStatistics

CFG = """# MXNet's speech example
[DEFAULT]
[data]
kaldi_root =
train = train.feats
dev = "dev.feats"  ; held out
format = kaldi
xdim = 40
ydim = 3920
[arch]
num_hidden = 1024
num_hidden_proj: 512
num_lstm_layer = 3
[train]
method = {}
optimizer = {}
context = {}
buckets = 100, 200, 300
batch_size = 40
truncate_len = 20
num_epoch = 12
learning_rate = 1
momentum = 0.9
weight_decay = 0.008
clip_gradient = 0
decay_factor = 2
decay_lower_bound = 1e-6
initializer = Uniform
init_scale = 0.05
show_every = 1000
"""
TABLES = [
    [["en", "de"], ["A dog.", "Ein Hund."], ['Say "yes", please', "Sag ja;\nbitte"]],
    [["My corpus"], [], ["id", "German (DE)", "text_en-US"], [1, "Tür", "door"], [2, "a|b", ""]],
    [["Source Text", "target", "fr"], ["one", "eins", "un"]],
    [["file_name", "Transcript"], ["a.wav", "ab"]],
    [["no header", "kein Kopf"], ['"Quoted" text', "Text"]],
]
RECORDS = [
    {"translation": {"en": "A dog.", "de": "Tür \U0001f600"}, "id": 1.5},
    {"audio": {"path": "a.wav", "array": [0, 1]}, "text": None},
    {"source": "one", "target": True},
    ["one", "eins"],
]


def read_clips(path="."):
    with locations.Locator(allow_commands=False, encoding="utf-8") as locator:
        for clip in layouts.ClipFinder(locator).corpus(path):
            list(audio.Reading(clip).blocks(RATE))


def cases_of(read, texts):
    """Make a case of each file, which is given by its name and its text."""
    return [(name, partial(read, name), [text.encode()]) for name, text in texts.items()]


def kaldi_cases():
    """Return each case as its file, what reads it, and valid contents. All else stays valid."""
    features, labels = utterances(2, seed=0)
    features = {key: matrix[:4].astype(np.float32) for key, matrix in features.items()}
    labels = {key: own[:4].tolist() for key, own in labels.items()}
    posteriors = {key: [[(label, 1.0)] for label in own] for key, own in labels.items()}
    doubles = {key: matrix.astype(np.float64) for key, matrix in features.items()}

    def archives(writer, records, *options):
        for form in "ark", "ark,t":
            with writer(f"{form}:seed") as archive:
                for key, values in records.items():
                    archive.write(key, values, *options)
            yield Path("seed").read_bytes()

    matrices = [*archives(kaldi.FloatMatrixWriter, features)]
    matrices += archives(kaldi.DoubleMatrixWriter, doubles)
    for method in kaldi.CompressionMethod.__members__.values():
        matrices.append(next(archives(kaldi.CompressedMatrixWriter, features, method)))
    vectors = [*archives(kaldi.Int32VectorWriter, labels)]
    vectors += archives(kaldi.PosteriorWriter, posteriors)
    write_archive(Path("feats.ark"), features)
    write_archive(Path("pdf.ark"), labels)
    write_archive(Path("cmvn.ark"), {"s": [[3] * 5 + [2], [9] * 5 + [0]]})
    soundfile.write("a.wav", tones("abc"), RATE)
    texts = {
        "arks": "NO_FEATURE_TRANSFORM ark:feats.ark\nark,s,cs:pdf.ark\n",
        "scps": "scp:feats.scp\npdf.scp\n",
        "htks": "NO_FEATURE_TRANSFORM a.htk\na.lab\n",
        "a.lab": "0 1\n2\n3\n",
        "utt2spk": "u00 s\nu01 s\n",
        "wav.scp": 'a a.wav\nb ".\\a.wav"\n',
        "text": "u00 ab\nu01 Tür zu\n",
        "segments": "u00 a 0 0.1\nu01 b 5e-2 -1\n",
    }
    for name, text in texts.items():
        Path(name).write_bytes(text.encode())
    Path("a.htk").write_bytes(struct.pack(">iihh10f", 2, 100_000, 20, 9, *range(10)))

    def aligned(listing, form="kaldi"):
        with locations.Locator(allow_commands=False, encoding="utf-8") as locator:
            found_features, found_labels = find_aligned(listing, form, locator)
            speakers = None
            if listing == "scps":
                speakers = SpeakerStatistics.read("cmvn.ark", "utt2spk", locator)
            for entry in found_features.values():
                read_features(entry, 5, speakers)
            for entry in found_labels.values():
                entry.read()

    arks, scps = partial(aligned, "arks"), partial(aligned, "scps")
    htks = partial(aligned, "htks", "htk")
    cases = [
        ("feats.ark", arks, matrices),
        ("feats.ark", scps, matrices),
        ("pdf.ark", arks, vectors),
        ("pdf.ark", scps, vectors),
        ("feats.scp", scps, [b"u00 feats.ark:4[0:2,0:4]\nu01 feats.ark:4[:,:]\n"]),
        ("pdf.scp", scps, [b"u00 pdf.ark:4[1:2]\nu01 a.lab\n"]),
        ("arks", arks, [b"final.mat scp:feats.scp\npdf.ark\n", b"ark:-\nark:true |\n"]),
        *((name, scps, []) for name in ("cmvn.ark", "utt2spk")),
        *((name, htks, []) for name in ("htks", "a.htk", "a.lab")),
        *((name, read_clips, []) for name in ("wav.scp", "text", "segments")),
    ]
    return [(name, read, [Path(name).read_bytes(), *seeds]) for name, read, seeds in cases]


def cfg_cases():
    def read():
        resolve(AcousticSettings, read_cfg(Path("a.cfg").absolute()))

    def read_with(key):
        """Most changes to a whole file spoil a key, so these cases change only one value."""
        line = re.search(rb"(?m)^%b\b.*" % key, whole[1])[0]
        put("a.cfg", whole[1].replace(line, key + b" = " + Path("value").read_bytes()))
        read()

    choices = [("truncated-bptt", "speechSGD", "gpu0"), ("bucketing", "adam", "cpu0")]
    whole = [CFG.format(*choice).encode() for choice in choices]
    values = re.findall(rb"(?m)^(\w+) ?[=:] ?(.*)", whole[1])
    return [
        *(("a.cfg", read, [seed]) for seed in [*whole, b"[arch]\nnum_hidden=8", b"[DEFAULT]\n"]),
        *(("value", partial(read_with, key), [value, value * 99]) for key, value in values),
    ]


def table_cases():
    def delimited(rows, delimiter, quoting):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
        return text.getvalue()

    def read(*arguments):
        list(read_table(*arguments))

    grids = [delimited(*x) for x in product(TABLES, "\t,;|", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])]
    grids += ["sep=;\n" + grids[4], grids[0].replace("\r\n", "\r")]
    lines = [f"{json.dumps(record)}\n" * 2 for record in RECORDS]
    seeds = {
        "a.csv": [grids[0].encode("utf-16"), *map(str.encode, grids + lines)],
        "a.jsonl": [*map(str.encode, lines)],
    }
    languages = [(None, None), ("en", "de"), ("German", None), ("pt-BR", "id")]
    wanted = [
        ClipColumns(RECORDING | TRANSCRIPT),
        label_columns(None),
        *(PairColumns(*pair) for pair in languages),
    ]
    return [
        (name, partial(read, name, "utf-8", columns, chosen), seeds[name])
        for name, columns, chosen in product(seeds, wanted, [None, [2, 1], ["en", "de"], ["id", 3]])
    ]


def filling_cases():
    """A table that can be read can be filled, and then has the texts that it had."""
    types = {"prediction": list, "confidence": float}

    def fill(name):
        layout = Layout()
        rows = list(read_every_row(name, "utf-8", Columns({"text": ["text"]}), ["text"], layout))
        if not rows:
            return
        cells = ((row.line, {"prediction": ["=a", 'b"'], "confidence": 0.5}) for row in rows)
        fill_table(layout, f"filled-{name}", types, cells, overwrite=True)
        if layout.separator:  # a file of two dialects may be taken for the other once it is filled
            again = {x.line: x.cells for x in table_rows(replace(layout, path=f"filled-{name}"))}
            for line, before in table_rows(layout):
                assert all(x in ("", y) for x, y in zip(before, again[line], strict=False))
                assert not any(before[len(again[line]) :])
            return
        try:
            again = read_every_row(f"filled-{name}", "utf-8", Columns({"text": ["text"]}), ["text"])
            assert [row.cells for row in again] == [row.cells for row in rows]
        except InputError as error:
            raise AssertionError("the filled table is faulty") from error

    def fill_sheet():
        with zipfile.ZipFile("whole.xlsx") as whole, zipfile.ZipFile("a.xlsx", "w") as changed:
            for part in whole.namelist():
                changed.writestr(
                    part, Path("sheet").read_bytes() if part == sheet else whole.read(part)
                )
        fill("a.xlsx")

    grid = [["Title"], ["id", "text", "confidence"], [1, 'a "b",\nc', None], [2, "Tür", 0.1]]
    book, sheet = openpyxl.Workbook(), "xl/worksheets/sheet1.xml"
    for row in grid:
        book.active.append(row)
    book.save("whole.xlsx")
    records = [{"text": 'a "b"', "in": {"x": [1, "}"]}}, {"text": "Tür", "confidence": None}]
    texts = {
        "a.csv": 'Title\r\nid,text,confidence\r\n1,"a ""b"",\nc",\r\n\r\n2,Tür,0.1',
        "b.csv": "sep=;\ntext;id\na;1\ntext;id\nb;2\n",
        "a.tsv": '\ufefftext\tid\n"a" b\t1\nc\t\n',
        "a.jsonl": "".join(f"{json.dumps(record)}\n" for record in records),
        "a.json": json.dumps(records, indent=1),
    }
    return [
        *cases_of(fill, texts),
        ("sheet", fill_sheet, [zipfile.ZipFile("whole.xlsx").read(sheet)]),
    ]


def label_cases():
    def read(name):
        cells = list(read_lines(name))
        for cell in cells:
            (
                label_cells.number_in(cell),
                [*map(label_cells.plain_label, label_cells.labels_in(cell))],
            )
        label_cells.may_have_thousands(cells), label_cells.kind_of_labels(cells, name)

    texts = {
        "lists": "[\"a\", 1]\n['b' 'c']\n[1 0]\n('d',)\n[]\n",
        "joined": "a\nb\na, b;c|d\n",
        "numbers": "1.0\n+2\n1,500\n-.5e3\n1,2\n",
    }
    return cases_of(read, texts)


def catalogue_cases():
    from formats import test_as_tools_write as tools
    from formats.test_catalogues import PAIRS
    from support import filler_of

    def read(name):
        list(read_pairs(name, None, None))

    def fill(name):
        """What is written must be readable in its turn."""
        catalogue = open_catalogue(name)
        content, _ = catalogue.filled(filler_of(kind=Filler, memory=Memory(catalogue.finished())))
        try:
            open_catalogue(name).merged_with(type(catalogue)(name, content))
        except InputError as error:
            raise AssertionError("the filled file is faulty") from error

    tags = '<bpt i="1" x="2">a</bpt>b<ept i="1"/><ph>c<sub>d</sub></ph><hi><it pos="end"/></hi>'
    texts = {name: text for name, (text, _) in PAIRS.items()} | {
        "x.pot": 'msgid ""\nmsgstr "Content-Type: a; " "charset=CP1252"\nmsgid "\\344"\nmsgstr ""',
        "x.sdlxliff": tools.xliff_1(
            f'<trans-unit id="1"><source>A. B.</source><seg-source>{tools.SOURCES}</seg-source>'
            f'<target><x id="1"/>{tools.sentence(1, "X.")}</target><sdl:seg-defs>'
            '<sdl:seg id="1" conf="Translated"/><sdl:seg id="2"/></sdl:seg-defs></trans-unit>'
        ),
        "marks.xlf": tools.xliff_2(
            '<unit id="1"><segment><source><pc id="1">a <sm id="m" translate="no"/>b</pc></source>'
            '</segment><segment><source>c<em startRef="m"/><!-- d -->e</source></segment></unit>'
        ),
        "tags.tmx": tools.memory_of(tags, tags.replace(' x="2"', "")).decode(),
    }
    return cases_of(read, texts) + cases_of(fill, {x: texts[x] for x in texts if ".tmx" not in x})


def conll_cases():
    def read(name):
        for _, (_, labels) in ConllFile(name, "utf-8").read():
            if mark_entities(labels):
                entities(labels)

    word = "\t_\tNOUN\t_\t_\t0\troot\t_\t_\n"
    texts = {
        "a.conll": "-DOCSTART- -X- O\n\nNew NNP B-LOC\nYork NNP I-LOC\n\n# # O\nAnn NNP S-PER\n",
        "a.conllu": f"# text = du\n1-2\tdu{word}1\tde{word}1.1\tle{word}\n",
        "a.conllup": "# global.columns = ID FORM NE\n1\tAnn\tB-PER\n2-3\tdu\t_\n",
        "a.csv": 'sentence_id,word,tag\n1,Ann,B-PER\n1,",",O\n2,runs,O\n',
    }
    return cases_of(read, texts)


def tagged_cases():
    from formats.test_tagged_records import COUNTS, WRITERS, document, save

    def read(name, columns=None):
        for _, (words, tags) in TaggedRecords(name, "utf-8", columns).read():
            assert len(words) == len(tags)

    chance = random.Random(0)
    texts = {"tokens.jsonl": '{"tokens": ["To", "Oslo"], "ner_tags": ["O", "B-LOC"], "a": [0, 1]}'}
    for name, write in WRITERS.items():
        if not name.endswith(".parquet"):
            records = [write(*document(chance, COUNTS["UTF-16"])[:2]) for _ in range(2)]
            texts[name] = save(Path(name), records).read_bytes().decode()
    return cases_of(read, texts) + cases_of(partial(read, columns=["text", "label"]), texts)


def text_cases():
    def read(name):
        kind_of_lines(list(read_lines(name)))
        list(read_sentences(name, "utf-8", detect_layout(name, "utf-8"), "text"))

    texts = {
        "a.txt": "\ufeffDr. A runs. B? \u201cC!\u201d\r\n\r\n\u732b\u3002D\n",
        "wiki.txt": "\n = A = \n\n b . c . \n\n = = D = = \n",
        "a.jsonl": '{"text": "A.\\n\\nB.", "id": [1]}\n' * 2,
        "other.txt": '# a\nmsgid "b"\n<?xml?><a>\nkey=value\n1\n00:00:01,000 --> 00:00:02,000\n',
    }
    return cases_of(read, texts)


def arpa_cases():
    lines = ["\\data\\", "ngram 1=2", "ngram 2=1", "", "\\1-grams:", "-1.5\t<s>\t-0.3", "-99 a"]
    text = "\n".join([*lines, "\\2-grams:", "-1e-2\t<s> a", "\\end\\"])
    return cases_of(lambda name: list(read_arpa(read_lines(name), name)), {"a.arpa": text})


def chat_cases():
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"from": "gpt", "value": 1},
    ]
    records = {"messages": turns, "system": "b"}, {"instruction": "a", "input": "b", "output": "c"}
    files = {"a.jsonl": "\n".join(map(json.dumps, records)), "a.csv": "prompt,system,answer\na,b,c"}

    def read(name):
        return holds_chats(name, "utf-8"), *read_prompts(name, "utf-8"), *read_chats(name, "utf-8")

    return cases_of(read, files)


def recipe_cases():
    text = (
        'task = "transformer"\nmodel.width = 8\n[data]\ntrain = ["a", "b"]\nsource = "en"\n'
        'target = "de,fr"\nweights = [1, 0.5]\n[decode]\nalpha = "auto"\nsplit = false\n'
    )
    return cases_of(lambda x: resolve(TransformerSettings, read_toml(Path(x))), {"a.toml": text})


def sound_cases():
    """Headers of recordings, and the tables that list them."""
    Path("wavs").mkdir()
    cases = []
    for name in "wavs/a.wav", "b.flac", "c.mp3", "d.caf":
        soundfile.write(name, tones("ab")[:1200], RATE)
        put(f"{name}.tsv", f"path\ttext\n{name}\tab\n".encode())
        cases.append((name, partial(read_clips, f"{name}.tsv"), [Path(name).read_bytes()]))
    tables = {
        "metadata.csv": 'a|"1" b|one b\n',
        "a.tsv": "path\ttext\toffset\tduration\nwavs/a.wav\tab\t0.01\t5e-2\n",
        "a.csv": "file,text,start,end\nwavs/a.wav,ab,00:00:00.01,0.05\n",
    }
    return cases + cases_of(read_clips, tables)


def annotation_cases():
    from formats import test_annotations as tools

    def list_clips(name):
        with locations.Locator(allow_commands=False, encoding="utf-8") as locator:
            layouts.ClipFinder(locator).corpus(name, is_for_training=True)

    soundfile.write("story.wav", tones("ab"), RATE)
    nested = partial(tools.save_elan, "story.eaf", {"ref": tools.SAID}, [("tx", "ref", tools.SAID)])
    cases = []
    for write in nested, *tools.WRITERS.values():
        name = str(write())
        cases.append((name, partial(list_clips, name), [Path(name).read_bytes()]))
    return cases


def document_cases():
    """A model that copies gives the file back, and what any other writes can be read again."""

    def translate(name):
        same, _ = open_document(name).filled(filler_of(list, ""))
        assert same == Path(name).read_bytes()
        Path(f"new-{name}").write_bytes(open_document(name).filled(filler_of(language="pl"))[0])
        try:
            list(open_document(f"new-{name}").units())
        except InputError as error:
            raise AssertionError("the translated file is faulty") from error

    return cases_of(translate, DOCUMENTS)


def span_cases():
    """A line that is copied for its translation must come back with all its spans."""
    rules, statistics = current_span_rules(), CorpusStatistics(scripts=("Latn",))
    finder = rules.finder([*rules.patterns, "scripts"], statistics)

    def read(name):
        for line in read_lines(name):
            _, masked, _ = finder.mask(line).unwrapped()
            passages = Splitter(statistics, "en", 16, by_sentence=True).split(masked)
            restored = finder.restore(Masked.joined(passages), masked)
            assert all(span.text.strip() in restored for span in masked.spans)

    line = '<b>%1$s {a} <i translate="no">b</i> https://a.org/(b) a@b.org `c`. 1,500.5|\u732b</b>'
    return cases_of(read, {"a.txt": line})


TARGETS = {
    "annotations": annotation_cases,
    "arpa": arpa_cases,
    "catalogues": catalogue_cases,
    "cfg": cfg_cases,
    "chats": chat_cases,
    "conll": conll_cases,
    "documents": document_cases,
    "filling": filling_cases,
    "kaldi": kaldi_cases,
    "labels": label_cases,
    "recipes": recipe_cases,
    "sound": sound_cases,
    "spans": span_cases,
    "tables": table_cases,
    "tagged": tagged_cases,
    "text": text_cases,
}


def confine(folder):
    """Let no input name a file outside the folder, start a program or read standard input."""
    look_for = locations._look_for

    def look_inside(location, listed_in, where):
        path = look_for(location, listed_in, where)
        if not path.resolve().is_relative_to(folder):
            raise InputError(f"{where}: {path} is outside the fuzzer's folder")
        return path

    def forbid_programs(event, _):
        if event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"):
            raise AssertionError("an input tried to start a program")

    locations._look_for = look_inside
    os.environ["PATH"] = ""  # so that ffmpeg is not found
    sys.addaudithook(forbid_programs)
    sys.stdin = None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)


def put(name, content):
    Path(name).unlink(missing_ok=True)  # overwriting would wait for the disk
    Path(name).write_bytes(content)


def mutate(data, most, seed):
    """Now and then repeat a few bytes many times, for long names, numbers and nestings."""
    chance = random.Random(seed)
    if len(data) < 2 or chance.random() > 0.03:
        return atheris.Mutate(data, most)
    start = chance.randrange(1, len(data))
    run = data[start : start + chance.randint(1, 6)] * int(2 ** chance.uniform(1, 13))
    return (data[:start] + run[: most - len(data)] + data[start:])[:most]


def attempt(cases, data):
    """Put the content in its case's file, and say whether it is read or refused."""
    name, read, seeds = cases[int.from_bytes(data[:1]) % len(cases)]
    put(name, data[1:])
    try:
        read()
    except InputError:
        return "refused"
    finally:
        put(name, seeds[0])
    return "read"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1, help="any number but 0")
    parser.add_argument("--replay", type=lambda path: Path(path).read_bytes(), metavar="FILE")
    options = parser.parse_args()

    logging.disable()
    folder = Path(tempfile.mkdtemp(prefix="seqloom-fuzz-")).resolve()
    for name in "files", "corpus":
        (folder / name).mkdir()
    os.chdir(folder / "files")
    cases = TARGETS[options.target]()
    for number, (_, _, seeds) in enumerate(cases):
        for index, seed in enumerate(seeds):
            (folder / "corpus" / f"{number}-{index}").write_bytes(bytes([number]) + seed)
    confine(folder / "files")
    if options.replay is not None:
        print(attempt(cases, options.replay))
        shutil.rmtree(folder)
        return

    counts = Counter()
    start = time.monotonic()

    def try_one(data):
        counts[attempt(cases, data)] += 1
        if (minutes := (time.monotonic() - start) / 60) >= options.minutes:
            print(
                f"{options.target}: no fault in {minutes:.1f} minutes; {counts.total():,} inputs "
                f"tried, {counts['read']:,} read, {counts['refused']:,} refused",
                flush=True,
            )
            shutil.rmtree(folder)
            os._exit(0)  # libFuzzer never returns, and takes any other exit for a crash

    flags = f"-seed={options.seed} -max_len=8192 -mutate_depth=2 -timeout=10 -rss_limit_mb=0"
    exits = "-error_exitcode=1 -timeout_exitcode=1"
    places = [f"-artifact_prefix={folder}/", str(folder / "corpus")]
    atheris.Setup(
        [sys.argv[0], *flags.split(), *exits.split(), *places], try_one, custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
