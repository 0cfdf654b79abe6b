"""Runs each page's ```python blocks in order. A block fenced as ```py needs a GPU, ranks or a download."""

import re

import pytest

import fp8autocast as fp8
from tests.support.paths import ROOT
from tests.support.processes import run_fresh

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "sample.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    run_fresh("import runpy, sys; runpy.run_path(sys.argv[1])", script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_and_links_exist(page):
    text = page.read_text(encoding="utf-8")
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    assert not [name for name in re.findall(r"(?<![\w./-])fp8\.(\w+)", text) if not hasattr(fp8, name)]
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists() and (not anchor or anchors(target).count(anchor) == 1), (link, anchor)


@pytest.mark.hub
def test_the_readmes_first_sample_trains_in_fp8(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    exec(blocks(PAGES[0], "py")[0], names := {})
    assert fp8.health(names["model"]).scalars()["fp8/grad_output/amax"] > 0
    assert fp8.summary(names["model"]).features["unpad"] == "on"


def test_every_public_name_and_page_is_listed():
    reference, readme = ((ROOT / name).read_text(encoding="utf-8") for name in ("docs/api.md", "README.md"))
    listed = re.findall(r"`(\w+)[`(]", reference)  # a whole name, alone or before its arguments
    assert not [name for name in fp8.__all__ if name not in listed]
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme]


def test_the_messages_that_the_troubleshooting_page_quotes_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "fp8autocast").rglob("*.py"))
    cells = re.findall(r'^\| (".*?") \|', (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"), re.MULTILINE)
    quoted = re.findall(r'"(.*?)"', " ".join(cells))
    assert len(quoted) > 20 and not [words for words in quoted if words not in source]
