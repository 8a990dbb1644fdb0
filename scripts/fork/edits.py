"""Our edits inside an upstream file, as line numbers and added lines.

Line numbers refer to the unedited file, and are in ascending order::

    @@ after 9
    +import numpy as np
    @@ replace 91
    +    return None
    @@ delete 100-104
"""

import difflib
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


HUNK = re.compile(r"@@ (after|replace|delete) (\d+)(?:-(\d+))?\n((?:\+.*\n?)*)")


class Hunk(NamedTuple):
    """The replacement of ``lines[start:stop]`` by `added_lines`."""

    start: int
    stop: int
    added_lines: list[str]


def parse_hunks(script: str) -> list[Hunk]:
    if unparsed := HUNK.sub("", script):
        raise ValueError(
            f"neither a hunk header nor a '+' line: {unparsed.splitlines()[0]!r}"
        )
    return [
        Hunk(
            int(first) - (kind != "after"),
            int(last or first),
            [line[1:] for line in added.splitlines(keepends=True)],
        )
        for kind, first, last, added in HUNK.findall(script)
    ]


def format_hunk(hunk: Hunk) -> str:
    start, stop, added_lines = hunk
    kind = "after" if start == stop else "replace" if added_lines else "delete"
    line_range = f"{start + 1}-{stop}" if stop > start + 1 else stop
    return "".join([f"@@ {kind} {line_range}\n", *(f"+{x}" for x in added_lines)])


def combine_scripts(scripts: Iterable[str]) -> str:
    """Return one script with the hunks of `scripts`, which edit the same text."""
    hunks = [hunk for script in scripts for hunk in parse_hunks(script)]
    return "".join(map(format_hunk, sorted(hunks, key=lambda hunk: hunk[:2])))


def apply_script(script: str, text: str) -> str:
    """Return `text` with the edits of `script`."""
    old, new, consumed = text.splitlines(keepends=True), [], 0
    for start, stop, added_lines in parse_hunks(script):
        if not consumed <= start <= stop <= len(old):
            raise ValueError(
                f"the hunk at line {stop} overlaps another, is out of order, or is past the end"
            )
        new += [*old[consumed:start], *added_lines]
        consumed = stop
    return "".join([*new, *old[consumed:]])


def compute_script(old: str, new: str, other_script: str = "") -> str:
    """Return the script that, combined with `other_script`, turns `old` into `new`."""
    before = apply_script(other_script, old).splitlines(keepends=True)
    after = new.splitlines(keepends=True)
    matcher, script = difflib.SequenceMatcher(None, before, after, autojunk=False), ""
    other_hunks = parse_hunks(other_script)
    for kind, start, stop, first, last in matcher.get_opcodes():
        if kind == "equal":
            continue
        for other in other_hunks:
            # Convert the range to indices of `old`, one preceding hunk at a time.
            if start >= other.start + len(other.added_lines):
                offset = len(other.added_lines) - (other.stop - other.start)
                start, stop = start - offset, stop - offset
            elif stop > other.start:
                raise ValueError(
                    f"the edit at line {other.stop} belongs to another patch"
                )
            else:
                break
        if any(other.start == other.stop == start == stop for other in other_hunks):
            raise ValueError(f"another patch inserts after line {stop} too")
        script += format_hunk(Hunk(start, stop, after[first:last]))
    return script


def merge_texts(ours: str, base: str, theirs: str) -> str:
    """Return git's three-way merge of `ours` and `theirs` from `base`, with conflict markers."""
    with tempfile.TemporaryDirectory() as directory:
        versions = {"fork": ours, "pinned": base, "upstream": theirs}
        for name, text in versions.items():
            Path(directory, name).write_bytes(text.encode())
        result = subprocess.run(
            ["git", "merge-file", "--stdout", "--diff3", *versions],
            cwd=directory,
            stdout=subprocess.PIPE,
        )
    # Up to 127, the status is the number of conflicts.
    if result.returncode not in range(128):
        result.check_returncode()
    return result.stdout.decode()


def has_conflict(text: str) -> bool:
    return re.search(r"(?m)^(<{7}|>{7}) ", text) is not None
