"""Reads the code blocks, commands and headings of the project's Markdown pages."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The pages whose examples users follow, relative to the root.
MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)?"
    r" *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    """A fenced code block."""

    language: str
    code: str
    #: The line of the page on which the code starts.
    line: int
    #: Why it cannot run in a test, from the comment `<!-- not run: REASON -->` above it.
    not_run: str | None


def blocks(text):
    found = []
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("code")) + 1
        found.append(Block(match["language"], match["code"], line, match["reason"]))
    return found


def prose(text):
    """The page without its code blocks."""
    return _BLOCK.sub("", text)


def command_lines(block):
    """The commands of a shell block, each on one line."""
    lines = block.code.replace("\\\n", " ").splitlines()
    return [line for line in lines if words_of(line)]


def words_of(line):
    return shlex.split(line, comments=True)


def anchors(text):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
