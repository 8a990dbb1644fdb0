"""Fixes of upstream's bugs, each of which is exported and dropped separately.

``edits/fixes/NAME.patch`` holds a commit message, and an edit script for each file::

    Keep floor division of floats by one

    @@ file pytensor/tensor/rewriting/math.py
    @@ after 2641
    +    ...

Line numbers are those of the pinned release, so any subset of the fixes applies.
``tests/fixes/test_NAME.py`` fails on a release that still has the bug.
"""

import re
from pathlib import Path
from typing import NamedTuple

import edits


DIRECTORY = "edits/fixes"


class Fix(NamedTuple):
    name: str
    message: str
    #: The edit script of each upstream file, by path.
    scripts: dict[str, str]

    @property
    def path(self) -> str:
        return f"{DIRECTORY}/{self.name}.patch"

    @property
    def test_path(self) -> str:
        return f"tests/fixes/test_{self.name}.py"

    def format_patch(self) -> str:
        sections = [f"@@ file {p}\n{s}" for p, s in sorted(self.scripts.items()) if s]
        return f"{self.message}\n\n{''.join(sections)}"


def read_fixes(root: Path) -> list[Fix]:
    """Return the fixes of the repository `root`, sorted by name."""
    fixes = []
    for path in sorted((root / DIRECTORY).glob("*.patch")):
        text = path.read_text(encoding="utf-8")
        message, *fields = re.split(r"(?m)^@@ file (\S+)\n", text)
        scripts = dict(zip(fields[::2], fields[1::2], strict=True))
        fixes.append(Fix(path.stem, message.strip(), scripts))
    return fixes


def combine_scripts(path: str, fixes: list[Fix], script: str = "") -> str:
    """Return one script with `script` and the edits that `fixes` make to `path`."""
    return edits.combine_scripts([*(f.scripts.get(path, "") for f in fixes), script])
