"""Divide the fork's files into the commits that commits.toml describes."""

import ast
import re
import tomllib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypedDict

import imports
import overlay


COMMIT_TABLE = Path(__file__).with_name("commits.toml")

#: These patterns match the remaining files, and reserve none for their commit.
CATCH_ALL_PATTERNS = {"*", "pytensor/*"}


class Commit(NamedTuple):
    message: str
    files: overlay.Files


class CommitSpec(TypedDict):
    """An entry of commits.toml, which has either `paths` or `each_in`."""

    message: str
    paths: list[str]
    each_in: str


class Series:
    """Our `files`, and those of them that commits have added to the tree `base` so far."""

    def __init__(self, files: overlay.Files, base: Path) -> None:
        self.files, self.edited = files, set(overlay.list_edited_files(fixes=[]))
        self.originals = {n: overlay.read_text_if_present(base / n) for n in files}
        self.new = {name for name in files if self.originals[name] is None}
        self.dependencies = {
            name: imports.find_dependencies(name, text or "", self.new)
            for name, text in files.items()
            if name not in self.edited
        }
        # Upstream's packages import each module of ours as soon as it exists.
        self.added = {name for name in self.edited if name.endswith("/__init__.py")}
        self.deferred_tests: set[str] = set()

    def match_files(self, patterns: Iterable[str]) -> set[str]:
        return {name for p in patterns for name in self.files if fnmatch(name, p)}

    def resolve_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return `names` and their transitive dependencies, except those already added."""
        resolved, queue = set(), list(names)
        while queue:
            if (name := queue.pop()) not in resolved and name not in self.added:
                resolved.add(name)
                queue += self.dependencies.get(name, ())
        return resolved

    def make_commit(self, message: str, names: set[str]) -> Commit:
        """Add `names` and their dependencies. A test is deferred until its modules are added."""
        self.deferred_tests |= set(filter(is_test, names))
        self.added |= self.resolve_dependencies(names - self.deferred_tests)
        for test in self.deferred_tests:
            if all(map(is_test, required := self.resolve_dependencies([test]))):
                self.added |= required
        return Commit(
            message, {name: self._get_current_text(name) for name in self.added}
        )

    def _get_current_text(self, name: str) -> str | None:
        """Return the file `name` without the imports of files that are not added yet."""
        text, absent = self.files[name], self.new - self.added
        original = self.originals[name] if name in self.edited else None
        return text and imports.remove_imports(absent, text, original)

    def split_directory(
        self, directory: str, reserved: set[str]
    ) -> Iterator[tuple[str, set[str]]]:
        """Yield the docstring and files of each module or package in `directory`.

        Those that depend on one of the `reserved` files are skipped.
        """
        names = self.match_files([f"{directory}/*"])
        groups: dict[str, set[str]] = {}
        for name in sorted(names - {f"{directory}/__init__.py"}):
            child = PurePosixPath(name).relative_to(directory).parts[0]
            groups.setdefault(child.removesuffix(".py"), set()).add(name)

        def resolve_group(stem: str) -> set[str]:
            return self.resolve_dependencies(groups[stem])

        # Dependencies sort first, since their own dependency sets are smaller.
        for stem in sorted(groups, key=lambda stem: len(resolve_group(stem))):
            if resolve_group(stem).isdisjoint(reserved - names):
                main = min(groups[stem], key=lambda n: not n.endswith("/__init__.py"))
                docstring = ast.get_docstring(ast.parse(self.files[main] or ""))
                tests = f"tests/{directory.removeprefix('pytensor/')}/test_{stem}.py"
                yield docstring or stem, groups[stem] | self.match_files([tests])


def is_test(name: str) -> bool:
    return name.startswith("tests/")


def generate_commits(files: overlay.Files, base: Path) -> Iterator[Commit]:
    """Yield each commit, with the contents of all our files after it."""
    specs: list[CommitSpec] = tomllib.loads(overlay.read_text(COMMIT_TABLE))["commit"]
    series = Series(files, base)
    for number, spec in enumerate(specs, 1):
        if "each_in" not in spec:
            yield series.make_commit(spec["message"], series.match_files(spec["paths"]))
            continue
        patterns = {
            path for later in specs[number:] for path in later["paths"]
        } - CATCH_ALL_PATTERNS
        for docstring, names in series.split_directory(
            spec["each_in"], series.match_files(patterns)
        ):
            first_clause = re.split(r"[,.]\s", f"{docstring} ")[0]
            yield series.make_commit(
                f"{spec['message']}{first_clause}\n\n{docstring}", names
            )
