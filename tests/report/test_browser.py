"""The HTML report, as a real browser shows it."""

import shutil

import pytest
from corpora import sentences, tiny, write_lines
from playwright.sync_api import sync_playwright

import seqloom
from seqloom.report import write_report

pytestmark = pytest.mark.filterwarnings("error:constrained_layout")  # a drawing has no room

PHONE, DESKTOP = 360, 1280
MARKUP = "<script>alert(1)</script><img/src=x/onerror=alert(2)></td></table>"
LONG_WORD = "https://example.org/" + "long" * 30
# Windows allows no angle brackets in a name, so the markup in these is entities and quotes.
FILE_NAME = "&lt;b&gt;it's&amp;" + "x" * 60


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not program:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    """A translation and a classifier, with markup in their texts, labels and names."""
    folder = tmp_path_factory.mktemp("marked")
    texts = [f"{MARKUP} {LONG_WORD} {sentence}" for sentence in sentences(12, 0)]
    pairs = write_lines(folder / f"{FILE_NAME}.tsv", [f"{text}\t{text}" for text in texts])
    rows = (f"{text}\t{[MARKUP, LONG_WORD][row % 2]}" for row, text in enumerate(texts))
    labels = write_lines(folder / f"{FILE_NAME}-labels.tsv", ["text\tlabel", *rows])
    changes = {
        "gnmt": {"data.train": pairs, "data.valid": pairs, "vocab.kind": "words"},
        "classify": {"data.train": labels, "data.valid": labels},
    }
    return [
        seqloom.train(task, folder / f"{FILE_NAME}-{task}", tiny(task, data, changes[task])).path
        for task in changes
    ]


@pytest.fixture(scope="module", params=["translation", "classifier", "both"])
def report(request, runs, tmp_path_factory):
    shown = {"translation": runs[:1], "classifier": runs[1:], "both": runs}[request.param]
    return shown, write_report(shown, tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture(params=[PHONE, DESKTOP])
def page(request, browser):
    with browser.new_page(viewport={"width": request.param, "height": 740}, offline=True) as page:
        yield page


def test_markup_is_shown_as_text_and_nothing_is_run_or_fetched(page, report):
    shown, path = report
    happened = []
    for event in "dialog", "console", "pageerror":  # the console would name whatever was blocked
        page.on(event, lambda what: happened.append(what))
    page.on("request", lambda request: happened.append(request.url))
    page.goto(path.as_uri())
    assert page.locator("h1").inner_text() == " · ".join(run.name for run in shown)
    overlaps = page.locator(".finding", has_text="overlap:").all_inner_texts()
    assert [FILE_NAME in finding for finding in overlaps] == [True] * len(shown)
    assert page.evaluate("[...document.images].every(x => x.alt && x.naturalWidth > 0)")
    examples = [(run / "examples.html").as_uri() for run in shown]
    for address in examples:
        page.goto(address)
        assert page.locator("td", has_text=MARKUP).count()
        assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert happened == [path.as_uri(), *examples]


def test_the_page_is_no_wider_than_the_screen(page, report):
    page.goto(report[1].as_uri())
    for settings in page.get_by_text("All settings").all():
        settings.click()
    assert page.locator("details td", has_text=FILE_NAME).first.is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
