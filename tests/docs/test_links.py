"""Links in the Markdown pages, and mentions of a page in the code, lead somewhere."""

import re

import pytest

from tests.docs.pages import MANUAL, ROOT, anchors, prose
from tests.test_layers import ORDER

CODE = ("pulse_train", "megatron_patches", "benchmarks", "examples", "launch", "tests")
CODE_SUFFIXES = (".py", ".sh", ".sbatch", ".yaml", ".toml", ".ipynb")
RUN_FOLDERS = ("model/", "model/adapter/", "checkpoints/", "reference/")


def leads_somewhere(target, page):
    """Whether the file exists, and has the anchor. `target` is relative to `page`."""
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    if not file.exists():
        return False
    return not anchor or anchor in anchors(file.read_text())


def broken_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page.read_text()))
    local = [target for target in targets if "://" not in target]
    return [target for target in local if not leads_somewhere(target, page)]


@pytest.mark.parametrize("page", [*MANUAL, "CHANGELOG.md", "data/README.md"])
def test_links_resolve(page):
    assert broken_links(ROOT / page) == []


def test_a_wrong_page_or_anchor_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `plan` command\n```sh\n# a comment\n```\n")
    wrong = ["gone.md", "other.md#a-comment", "#the-plan-command"]
    links = [f"[link]({target})" for target in ["other.md#the-plan-command", *wrong]]
    (tmp_path / "page.md").write_text(" ".join(links))
    assert broken_links(tmp_path / "page.md") == wrong


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("*"), *ROOT.glob("data/*")]
    for folder in CODE:
        files += (ROOT / folder).rglob("*")
    mentions = [
        (str(file.relative_to(ROOT)), target)
        for file in files
        if file.suffix in CODE_SUFFIXES
        for target in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert mentions
    readme = ROOT / "README.md"
    assert [each for each in mentions if not leads_somewhere(each[1], readme)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in MANUAL[1:] if f"]({page})" not in readme] == []


def test_the_architecture_page_has_each_package_in_the_order_of_imports():
    page = (ROOT / "docs/architecture.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == ORDER


@pytest.mark.parametrize("page", MANUAL)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(?:python )?(\w+/[\w/]*(?:\.py|\.sh|/))[` ]", (ROOT / page).read_text())
    roots = (ROOT, ROOT / "pulse_train")
    ours = [path for path in paths if path not in RUN_FOLDERS]
    assert [path for path in ours if not any((root / path).exists() for root in roots)] == []
