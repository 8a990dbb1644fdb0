"""Find the files that a Python file imports, and remove the imports of absent files."""

import ast
import re
from collections.abc import Container, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import edits


class Import(NamedTuple):
    """One name of an import statement, and the file that it comes from."""

    statement: ast.Import | ast.ImportFrom
    alias: ast.alias
    file: str
    is_module: bool


def find_imports(text: str, files: Container[str]) -> Iterator[Import]:
    """Yield each import in `text` from one of `files`, including those inside functions."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = getattr(node, "module", None)
            for alias in node.names:
                qualified_name = f"{source}.{alias.name}" if source else alias.name
                if file := _find_module_file(qualified_name, files):
                    yield Import(node, alias, file, is_module=True)
                elif source and (file := _find_module_file(source, files)):
                    yield Import(node, alias, file, is_module=False)


def _find_module_file(module: str, files: Container[str]) -> str | None:
    stem = module.replace(".", "/")
    return next((f for f in (f"{stem}.py", f"{stem}/__init__.py") if f in files), None)


def find_dependencies(name: str, text: str, files: Container[str]) -> set[str]:
    """Return those of `files` without which the file `name` cannot be imported.

    A package does not depend on the modules that its `__init__.py` only loads.
    """
    path = PurePosixPath(name)
    implicit_files = [
        f"{directory}/{file}"
        for directory in path.parents
        for file in ("__init__.py", "conftest.py")
    ]
    return {file for file in implicit_files if file in files} | {
        item.file
        for item in find_imports(text, files)
        if not (item.is_module and path.name == "__init__.py")
    }


def remove_imports(
    absent: Container[str], text: str, original: str | None = None
) -> str:
    """Return `text` with no imports from the `absent` files.

    If it is an edit of `original`, each change that uses such an import is removed too.
    """
    removed = list(find_imports(text, absent))
    if not removed:
        return text
    lines = dict(enumerate(text.splitlines(keepends=True), 1))
    for node, alias, _, _ in removed:
        node.names.remove(alias)
        if not node.names:
            lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
        elif node.lineno == node.end_lineno:
            lines[node.lineno] = f"{' ' * node.col_offset}{ast.unparse(node)}\n"
        else:
            lines[alias.lineno] = ""
    text = "".join(lines.values())
    if original is None:
        return text

    unbound = {item.alias.asname or item.alias.name for item in removed}
    kept = []
    for change in edits.HUNK.finditer(edits.compute_script(original, text)):
        kind, _, _, added = change.groups()
        words = set(re.findall(r"\w+", re.sub("#.*", "", added)))
        # An insertion with no words is the comment above imports that were removed.
        if not words & unbound and (words or kind != "after"):
            kept.append(change[0])
    return edits.apply_script("".join(kept), original)
