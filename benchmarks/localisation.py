"""Train on the Chinese catalogues of Python's tutorial, and fill in two files that are new to it.

One is a catalogue of that tutorial, which gettext's `msgfmt` then checks. The other is Symfony's
XLIFF file of German messages, whose placeholders are counted. Both lose their translations first.
"""

import argparse
import re
import subprocess
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import polib
from common.places import data
from lxml import etree

import seqloom

UNSEEN = "errors.po"
PLACEHOLDER = re.compile(r"\{\{ \w+ \}\}")


def train(folder: Path) -> Path:
    catalogues = sorted(data("localisation/python-tutorial-zh").glob("*.po"))
    files = {
        "data.train": [path for path in catalogues if path.name != UNSEEN],
        "data.test": data(f"localisation/python-tutorial-zh/{UNSEEN}"),
    }
    given = files | {"data.source": "en", "data.target": "zh", "train.minutes": 10}
    run = seqloom.train("transformer", folder, given)
    print(f"BLEU {run.test['bleu']:.1f} on {UNSEEN}, where copying has {run.test['copy_bleu']:.1f}")
    return run.path


def fill_po(model: seqloom.Translator, path: Path) -> None:
    catalogue = polib.pofile(data(f"localisation/python-tutorial-zh/{UNSEEN}"))
    for entry in catalogue:
        entry.msgstr = ""
    catalogue.save(path)
    filled = model.translate_file(path, path)
    command = "msgfmt", "--check", "--use-fuzzy", "--output-file", path.with_suffix(".mo"), path
    subprocess.run(command, check=True)
    print(f"{UNSEEN}: {filled} of {len(catalogue)} entries are filled, and msgfmt --check passes")


def fill_xliff(model: seqloom.Translator, path: Path, schema: Path | None) -> None:
    tree = etree.parse(data("localisation/validators.de.xlf"))
    etree.strip_elements(tree, "{*}target")
    tree.write(path, encoding="utf-8")
    filled = model.translate_file(path, path)
    tree = etree.parse(path)
    if schema:
        etree.XMLSchema(file=schema).assertValid(tree)
    sides = [
        [Counter(PLACEHOLDER.findall(unit.findtext(f"{{*}}{x}"))) for x in ("source", "target")]
        for unit in tree.iter("{*}trans-unit")
    ]
    kept = sum(source.total() for source, target in sides if source == target)
    total = sum(source.total() for source, _ in sides)
    print(f"{path.name}: {filled} units are filled, with {kept} of {total} placeholders")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="use this model, and train none")
    parser.add_argument("--schema", type=Path, help="XLIFF 1.2's XSD, to validate against")
    arguments = parser.parse_args()
    with TemporaryDirectory() as temporary:
        translator = seqloom.load(arguments.model or train(Path(temporary, "run")))
        fill_po(translator, Path(temporary, UNSEEN))
        fill_xliff(translator, Path(temporary, "validators.de.xlf"), arguments.schema)
