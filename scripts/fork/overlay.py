"""The fork as a set of changes to upstream: the pin, our modules and our edits."""

import hashlib
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from fixes import Fix, combine_scripts, read_fixes

import edits


ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = ROOT / "pyproject.toml"
HASH_TABLE = ROOT / "upstream.toml"
EDITS = ROOT / "edits"

PIN = re.compile(r'(?<="pytensor===)[^;" ]+')

#: Upstream generates this file, and the build adds our label to it.
VERSION_FILE = "pytensor/_version.py"

#: The contents of files by their path in upstream's tree, or None for a deleted one.
type Files = dict[str, str | None]


def read_text(path: Path) -> str:
    """Return a file's text, with the same line endings on every platform."""
    return path.read_text(encoding="utf-8")


def read_text_if_present(path: Path) -> str | None:
    return read_text(path) if path.is_file() else None


def write_files(root: Path, files: Files) -> None:
    """Write those of `files` that differ under `root`, and delete those that are None."""
    for name, text in files.items():
        if text is None:
            (root / name).unlink(missing_ok=True)
        elif text != read_text_if_present(root / name):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8", newline="\n")


def list_paths(root: Path, pattern: str) -> list[str]:
    """Return the paths that match the glob `pattern`, sorted and relative to `root`."""
    return sorted(path.relative_to(root).as_posix() for path in root.glob(pattern))


def compute_digest(path: Path) -> str:
    return hashlib.sha256(read_text(path).encode()).hexdigest()


def read_hashes() -> dict[str, str]:
    """Return the hash of each upstream file that we edit or replace."""
    return tomllib.loads(read_text(HASH_TABLE))["sha256"]


def get_pinned_version() -> str:
    [version] = PIN.findall(read_text(PYPROJECT))
    return version


def get_fork_version() -> str:
    return f"{get_pinned_version()}+{tomllib.loads(read_text(HASH_TABLE))['label']}"


def download_release(version: str, target: Path) -> str:
    """Unpack release `version`, or "latest", under `target`, and return its version."""
    requirement = "pytensor" if version == "latest" else f"pytensor==={version}"
    install = ["install", "--quiet", "--no-deps", "--no-compile", f"--target={target}"]
    if subprocess.call([sys.executable, "-m", "pip", *install, requirement]):
        sys.exit(f"Could not download {requirement}.")
    return get_release_version(target)


def get_release_version(upstream: Path) -> str:
    [release] = metadata.distributions(path=[str(upstream)])
    return release.version


def list_fork_modules() -> list[str]:
    return list_paths(ROOT, "pytensor/**/*.py")


def list_edited_files(fixes: list[Fix] | None = None) -> list[str]:
    """List the upstream files that our scripts or `fixes` (by default all fixes) edit."""
    names = {name.removesuffix(".txt") for name in list_paths(EDITS, "**/*.txt")}
    fixes = read_fixes(ROOT) if fixes is None else fixes
    return sorted(names.union(*(fix.scripts for fix in fixes)))


def get_script_path(name: str) -> str:
    """Return the path in this repository of the edit script for the upstream file `name`."""
    return f"edits/{name}.txt"


def edit_file(pinned: Path, name: str, fixes: list[Fix], script: str = "") -> str:
    """Return the file `name` under `pinned`, with the edits of `fixes` and `script`."""
    try:
        return edits.apply_script(
            combine_scripts(name, fixes, script), read_text(pinned / name)
        )
    except ValueError as error:
        sources = [fix.path for fix in fixes if name in fix.scripts]
        sys.exit(
            f"{', '.join(sources + [get_script_path(name)] * bool(script))}: {error}"
        )


def apply_fixes(pinned: Path, fixes: list[Fix]) -> Files:
    """Return the files that `fixes` edit, without our other changes."""
    names = {name for fix in fixes for name in fix.scripts}
    return {name: edit_file(pinned, name, fixes) for name in sorted(names)}


def collect_changes(pinned: Path, fixes: list[Fix] | None = None) -> Files:
    """Return every file in which the fork differs from the release under `pinned`.

    If `fixes` is given, the other fixes are omitted.
    """
    fixes = read_fixes(ROOT) if fixes is None else fixes
    files: Files = {name: read_text(ROOT / name) for name in list_fork_modules()}
    for name in list_edited_files(fixes):
        script = read_text_if_present(ROOT / get_script_path(name)) or ""
        files[name] = edit_file(pinned, name, fixes, script) or None
    return files


def list_hash_mismatches(upstream: Path) -> list[str]:
    """List the files that we edit or replace, whose hash differs under `upstream`."""
    return [
        name
        for name, expected in read_hashes().items()
        if not (upstream / name).is_file()
        or compute_digest(upstream / name) != expected
    ]


def find_incompatibilities(upstream: Path) -> list[str]:
    """Return a message for each reason why the fork does not apply to `upstream`."""
    hashes, ours, edited = read_hashes(), list_fork_modules(), list_edited_files()
    problems = [
        f"{name}: differs from its hash in upstream.toml"
        for name in list_hash_mismatches(upstream)
    ]
    problems += [f"{name}: both edited and replaced" for name in edited if name in ours]
    problems += [
        f"{name}: edited, but has no hash" for name in edited if name not in hashes
    ]
    for name in ours:
        # `a.py` and `a/__init__.py` are the same module, so either hides the other.
        stem = name.removesuffix(".py").removesuffix("/__init__")
        problems += [
            f"{name}: hides upstream's {theirs}, which has no hash in upstream.toml"
            for theirs in (f"{stem}.py", f"{stem}/__init__.py")
            if (upstream / theirs).is_file() and theirs not in hashes
        ]
    return problems


def merge_into_upstream(upstream: Path, pinned: Path, files: Files) -> Files:
    """Return `files`, which change `pinned`, merged into `upstream` with conflicts marked."""
    files = dict(files)
    for name, ours in files.items():
        base, theirs = (
            read_text_if_present(root / name) for root in (pinned, upstream)
        )
        if base != theirs:
            files[name] = (
                edits.merge_texts(ours or "", base or "", theirs or "") or None
            )
    return files


def list_conflicts(files: Files) -> list[str]:
    return [name for name, text in files.items() if edits.has_conflict(text or "")]
