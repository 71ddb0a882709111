"""A run of format 2 keeps the reading of data that is now refused, or read in another way."""

import shutil

import pytest
from corpora import write_lines
from stored_runs import FIXTURES

from seqloom.settings.toml import read_toml
from seqloom.stored import StoredRun

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("task", "lines", "key", "value"),
    [
        ("text-lm", ['{"content": "a"}'], "data.field", ""),
        ("text-lm", ['{"text": "a"}'], "data.field", "text"),
        ("classify", ["question,answer,label", "a,b,c"], "data.columns", ["question", "label"]),
        ("classify", ["text,label", "a,-1"], "data.unlabelled", ""),
        ("gnmt", ["a,b", "source,target", "c,d"], "data.columns", ["source", "target"]),
    ],
)
def test_its_settings_say_how_it_read(task, lines, key, value, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "format-2" / task, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_lines(tmp_path / read_toml(run / "config.toml")["data.train"], lines)
    assert StoredRun(run).settings[key] == value
