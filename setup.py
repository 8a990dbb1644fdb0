"""Build `pytensor` by laying our modules and edits over the pinned upstream wheel."""

import sys


if sys.version_info < (3, 12):  # noqa: UP036
    sys.exit(
        f"PyTensor needs Python 3.12 or newer, and this is {sys.version.split()[0]}. "
        "Install it in an environment made with `python3.12 -m venv`."
    )

import shutil
from email import message_from_string
from importlib import metadata
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel


sys.path.insert(0, str(Path(__file__).parent / "scripts" / "fork"))
import overlay


JAX_REQUIREMENT = "jax>=0.11.2,<0.13"


def find_upstream() -> metadata.Distribution:
    """Return the pinned release, after checking that our changes apply to it."""
    pin = overlay.get_pinned_version()
    for distribution in metadata.distributions(name="pytensor"):
        if distribution.version == pin:
            break
    else:
        sys.exit(
            f"The build needs upstream PyTensor {pin} in its environment. "
            "Leave build isolation on, and the installer provides it."
        )
    if problems := overlay.find_incompatibilities(
        Path(str(distribution.locate_file("")))
    ):
        sys.exit(
            "\n  ".join([f"The fork does not apply to PyTensor {pin}:", *problems])
        )
    return distribution


UPSTREAM = find_upstream()
CHANGES = overlay.collect_changes(Path(str(UPSTREAM.locate_file(""))))


def list_inherited_files() -> list[metadata.PackagePath]:
    """Return the files of upstream's package that the fork neither replaces nor deletes."""
    ours = set(overlay.list_fork_modules())
    return [
        file
        for file in UPSTREAM.files or ()
        if file.parts[0] == "pytensor"
        and file.suffix != ".pyc"
        and str(file) not in ours
        and CHANGES.get(str(file), "") is not None
    ]


def get_inherited_extras() -> dict[str, list[str]]:
    """Return upstream's requirements by extra, the unconditional ones under ``""``."""
    extras: dict[str, list[str]] = {}
    for line in UPSTREAM.requires or ():
        requirement, _, extra = line.partition("extra == ")
        requirement = requirement.removesuffix(" and ").rstrip("; ")
        extras.setdefault(extra.strip("\"'"), []).append(requirement)
    return extras


class PlatformDistribution(Distribution):
    """Account for the inherited files: upstream's modules and its compiled extension."""

    def has_pure_modules(self) -> bool:
        return True

    def has_ext_modules(self) -> bool:
        return True


class BuildOverlay(build_py):
    """Copy upstream's files, edit them, and add our modules."""

    def run(self) -> None:
        target = Path(self.build_lib)
        # An earlier build may have left a module that has since been deleted.
        shutil.rmtree(target / "pytensor", ignore_errors=True)
        for file in list_inherited_files():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), target / file)
        files = {name: CHANGES[name] for name in overlay.list_edited_files()}
        files[overlay.VERSION_FILE] = overlay.read_text(
            target / overlay.VERSION_FILE
        ).replace(f'"{UPSTREAM.version}"', f'"{overlay.get_fork_version()}"')
        overlay.write_files(target, files)
        super().run()

    def get_outputs(self, include_bytecode: bool = True) -> list[str]:
        inherited = [str(Path(self.build_lib, file)) for file in list_inherited_files()]
        return super().get_outputs(include_bytecode) + inherited


class StrictEditableWheel(editable_wheel):
    """Install a tree of links, as the checkout alone is not a whole package."""

    def run(self) -> None:
        self.mode = "strict"
        # The tree of another version would be mistaken for this one.
        for tree in Path("build").glob("__editable__.*"):
            if f"-{overlay.get_fork_version()}-" not in tree.name:
                shutil.rmtree(tree)
        super().run()


class OverlayWheel(bdist_wheel):
    """Give the wheel upstream's platform tag, and upstream's license next to ours."""

    def get_tag(self) -> tuple[str, str, str]:
        tag = message_from_string(UPSTREAM.read_text("WHEEL") or "")["Tag"]
        python, abi, platform = tag.split("-")
        return python, abi, platform

    def egg2dist(self, egginfo_path: str, distinfo_path: str) -> None:
        super().egg2dist(egginfo_path, distinfo_path)
        target = Path(distinfo_path, "licenses", "upstream")
        target.mkdir(parents=True)
        for file in UPSTREAM.files or ():
            if file.match("*.dist-info/licenses/*"):
                shutil.copy(file.locate(), target)


extras = get_inherited_extras()
extras["jax"].append(JAX_REQUIREMENT)

setup(
    version=overlay.get_fork_version(),
    python_requires=UPSTREAM.metadata["Requires-Python"],
    install_requires=extras.pop(""),
    extras_require=extras,
    entry_points={
        "console_scripts": [
            f"{script.name} = {script.value}"
            for script in UPSTREAM.entry_points.select(group="console_scripts")
        ]
    },
    ext_modules=[],
    distclass=PlatformDistribution,
    cmdclass={
        "build_py": BuildOverlay,
        "editable_wheel": StrictEditableWheel,
        "bdist_wheel": OverlayWheel,
    },
)
