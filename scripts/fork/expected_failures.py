"""A pytest plugin that applies expected_failures.toml to upstream's tests."""

import tomllib
from collections.abc import Generator
from pathlib import Path

import pytest


EXPECTED_FAILURES = tomllib.loads(
    Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
)


def is_listed(nodeid: str, kind: str) -> bool:
    """Return whether the list `kind` has `nodeid`, with or without its parameters."""
    names = EXPECTED_FAILURES.get(kind, ())
    return nodeid in names or nodeid.partition("[")[0] in names


# An xfail mark is not enough: some of these tests have a strict one, and fail by passing.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[
    None, pytest.TestReport, pytest.TestReport
]:
    report = yield
    if report.when != "call":
        return report
    differs = any(
        is_listed(report.nodeid, k) for k in ("limitation_removed", "bug_fixed")
    )
    if report.failed and (differs or is_listed(report.nodeid, "fails_upstream")):
        report.outcome = "skipped"
        report.wasxfail = "the fork differs" if differs else "fails upstream too"
    elif differs and (report.passed or hasattr(report, "wasxfail")):
        report.outcome = "failed"
        report.longrepr = (
            "Listed in expected_failures.toml, but behaves as it does upstream."
        )
        vars(report).pop("wasxfail", None)
    return report
