"""Record in this repository how a tree differs from the pinned release.

Changes to upstream's files go under edits/, with their hashes in upstream.toml. Our own
modules, new ones included, are copied. With --fix, the changes to upstream's files are added
to that fix instead.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import overlay
from fixes import Fix, combine_scripts, read_fixes
from overlay import ROOT, Files

import edits


def diff_file(name: str, original: str, text: str, other_script: str) -> str:
    try:
        return edits.compute_script(original, text, other_script)
    except ValueError as error:
        sys.exit(f"Nothing was recorded. {name}: {error}")


def format_hash_table(upstream: Path, names: Iterable[str]) -> str:
    header = overlay.read_text(overlay.HASH_TABLE).partition("[sha256]\n")[0]
    rows = (
        f'"{n}" = "{overlay.compute_digest(upstream / n)}"\n'
        for n in sorted(set(names))
    )
    return "".join([header, "[sha256]\n", *rows])


def update_fix(fix: Fix, tree: Path, upstream: Path) -> Files:
    """Return `fix` with the changes in `tree` that no other patch makes, and the hashes."""
    other_fixes = [other for other in read_fixes(ROOT) if other.name != fix.name]
    excluded = {overlay.VERSION_FILE, *overlay.list_fork_modules()}
    scripts = {}
    for name in set(overlay.list_paths(upstream, "pytensor/**/*.py")) - excluded:
        original, text = (
            overlay.read_text_if_present(r / name) for r in (upstream, tree)
        )
        script = (
            overlay.read_text_if_present(ROOT / overlay.get_script_path(name)) or ""
        )
        other_script = combine_scripts(name, other_fixes, script)
        if text != original or other_script:
            scripts[name] = diff_file(name, original or "", text or "", other_script)
    names = {*overlay.read_hashes(), *scripts} - (fix.scripts.keys() - scripts.keys())
    return {
        fix.path: fix._replace(scripts=scripts).format_patch(),
        "upstream.toml": format_hash_table(upstream, names),
    }


def collect_recorded_files(
    tree: Path, upstream: Path, fixes: list[Fix], contains_fixes: bool = True
) -> Files:
    """Return the files of this repository that, with `fixes`, turn `upstream` into `tree`.

    If not `contains_fixes`, `tree` lacks the edits of `fixes`, which only need hashes.
    """
    theirs, ours = (
        overlay.list_paths(upstream, "pytensor/**/*.py"),
        overlay.list_fork_modules(),
    )
    names = {*theirs, *overlay.list_paths(tree, "pytensor/**/*.py")} - {
        overlay.VERSION_FILE
    }
    texts = {name: overlay.read_text_if_present(tree / name) for name in sorted(names)}
    if unresolved := overlay.list_conflicts(texts):
        sys.exit(
            "\n  ".join(["Nothing was recorded. Conflicts remain in:", *unresolved])
        )

    files: Files = dict.fromkeys(
        map(overlay.get_script_path, overlay.list_edited_files([]))
    )
    hashed = [name for fix in fixes for name in fix.scripts]
    for name, text in texts.items():
        original = overlay.read_text_if_present(upstream / name)
        if original is None or name in ours:
            files[name] = None if text == original else text
        elif text != original or name in hashed:
            other_script = combine_scripts(name, fixes if contains_fixes else [])
            script = diff_file(name, original, text or "", other_script)
            files[overlay.get_script_path(name)] = script or None
        if original not in (None, text):
            hashed.append(name)
    return files | {"upstream.toml": format_hash_table(upstream, hashed)}


def write_recorded_files(tree: Path, files: Files) -> None:
    """Write those of `files` that differ, unless that would revert changes that `tree` lacks."""
    changed = {
        name: text
        for name, text in files.items()
        if text != overlay.read_text_if_present(ROOT / name)
    }
    if stale := [name for name in changed if _is_newer(name, tree)]:
        heading = (
            f"Nothing was recorded. These files are newer than their copies in {tree}:"
        )
        sys.exit("\n  ".join([heading, *stale]))
    overlay.write_files(ROOT, changed)
    for name, text in changed.items():
        print("removed" if text is None else "wrote", name)


def _is_newer(name: str, tree: Path) -> bool:
    """Return whether the file `name` was modified after its counterpart in `tree`."""
    ours, theirs = ROOT / name, tree / name.removeprefix("edits/").removesuffix(".txt")
    if not (ours.exists() and theirs.exists()):
        return False
    return ours.stat().st_mtime > theirs.stat().st_mtime


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/record-edits", description=__doc__)
    parser.add_argument(
        "tree",
        type=Path,
        help="build/__editable__*, or a checkout of a branch exported onto the pin",
    )
    parser.add_argument("--fix", metavar="NAME", help="a patch in edits/fixes")
    args = parser.parse_args()
    tree, fixes = args.tree, {fix.name: fix for fix in read_fixes(ROOT)}
    if args.fix and args.fix not in fixes:
        parser.error(f"write the commit message to edits/fixes/{args.fix}.patch first")
    if not (tree / "pytensor/__init__.py").is_file():
        parser.error(f"{tree} does not contain the whole package `pytensor`")
    with tempfile.TemporaryDirectory() as directory:
        overlay.download_release(overlay.get_pinned_version(), Path(directory))
        if args.fix:
            write_recorded_files(
                tree, update_fix(fixes[args.fix], tree, Path(directory))
            )
        else:
            write_recorded_files(
                tree,
                collect_recorded_files(tree, Path(directory), list(fixes.values())),
            )


if __name__ == "__main__":
    main()
