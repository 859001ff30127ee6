"""Runs every Python example in README.md and docs/, and checks their links and citations."""

import re
import subprocess
import sys

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCKS = {
    f"{page.name}-{block_number}": source
    for page in PAGES
    for block_number, source in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1
    )
}


@pytest.mark.parametrize("block_id", CODE_BLOCKS)
def test_documented_example_runs(block_id, tmp_path):
    (tmp_path / "example.py").write_text(CODE_BLOCKS[block_id], "utf-8")
    runner_arguments = (
        ["-m", "pytest", "--basetemp=temporary"] if "def test_" in CODE_BLOCKS[block_id] else []
    )
    subprocess.run([sys.executable, *runner_arguments, "example.py"], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_citation_has_a_definition_on_a_separate_line(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    definitions = re.search(r"(\n(\n\[[\w-]+\]: https://\S+)+)?\n\Z", prose)[0]
    assert set(re.findall(r"\]\[([^]]+)\]", prose)) == set(re.findall(r"\[(.+)\]: ", definitions))


def test_every_link_target_and_anchor_exists():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target_text = (page.parent / target if target else page).read_text("utf-8")
            heading_anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                for heading in re.findall(r"^#+ (.*)", target_text, re.M)
            ]
            assert not anchor or anchor in heading_anchors, (page.name, target, anchor)
