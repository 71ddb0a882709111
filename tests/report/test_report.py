"""The HTML report."""

import base64
import re
import shutil

from corpora import write_lines

import seqloom


def drawings(page):
    return [base64.b64decode(found).decode() for found in re.findall(r"base64,([^\"]+)", page)]


def test_users_text_stays_text_and_nothing_is_fetched(train, tmp_path):
    hostile = "<script>alert(1)</script> $\\oops{$ <img/src=x>"
    table = write_lines(tmp_path / "pairs.tsv", [f"{hostile}\t{hostile}"] * 4)
    run = train(
        "gnmt",
        {"data.train": table, "data.valid": table, "vocab.kind": "words", "train.report": True},
        tmp_path / "<b>run",
    )
    page = "".join((run.path / name).read_text() for name in ("examples.html", "report.html"))
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r"<script|<b>|<img/|(src|href)=\"(?!data:)", page)
    assert "$\\oops{$" in drawings(page)[0]


def test_runs_are_compared_with_reverts_and_resumes_marked(train, tmp_path, cli):
    plain = train("word-lm", {"batch.window": None, "batch.buckets": 2})
    bumpy = train(
        "word-lm", {"schedule.name": "revert", "optimizer.lr": 3, "train.validate_every": 1}
    )
    seqloom.resume(bumpy, {"train.steps": 9})
    cli("report", plain.path, bumpy.path, "--out", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert re.search(r"optimizer.lr</th><td>0.008</td><td>3.0", page)
    assert all(
        word in drawings(page)[0]
        for word in ("revert", "resume", "run0: validation", "run1: validation")
    )
    assert "buckets' edges" in drawings(page)[1]


def test_an_unfinished_run_whose_data_is_gone_still_has_its_curves(train, data, tmp_path, cli):
    run = train("word-lm", {"data.valid": shutil.copy(data / "valid.txt", tmp_path)}).path
    (tmp_path / "valid.txt").unlink()
    shutil.rmtree(run / "model")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-9])
    assert cli("report", run).lines == [str(run / "report.html")]
    assert re.search(r"(?s)not finished.*<img", (run / "report.html").read_text())
    assert "None could be made" in (run / "examples.html").read_text()
