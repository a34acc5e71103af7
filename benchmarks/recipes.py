"""Applies the diffs of docs/migrating.md to another program's source, to the letter."""

from __future__ import annotations

import pathlib
import re

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "migrating.md"


def diffs(heading: str) -> list[str]:
    """Those in the section of that heading."""
    section = PAGE.read_text("utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall("```diff\n(.*?)```", section, re.DOTALL)


def applied(diff: str, source: str) -> str:
    """Each hunk adds lines after one that stays, or in the place of those from one to another."""
    lines = source.splitlines()
    for hunk in diff.split("@@\n"):
        old = [line[1:].strip() for line in hunk.splitlines() if line[0] in " -"]
        bare = [line.strip() for line in lines]
        first = bare.index(old[0])
        end = bare.index(old[-1], first) + 1
        indent = lines[first][: -len(lines[first].lstrip())]
        new = [indent + line[1:] for line in hunk.splitlines() if line[0] == "+"]
        lines[end if hunk[0] == " " else first : end] = new
    return "\n".join(lines)
