"""A pytest plug-in: a skip fails unless the file $WRITEHEAD_EXPECTED_SKIPS, if set, lists it."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest


def judge(report):
    listing = os.environ.get("WRITEHEAD_EXPECTED_SKIPS")
    if listing and report.skipped:
        lines = Path(listing).read_text().splitlines()
        patterns = [line.split()[0] for line in lines if not line.startswith("#")]
        name = report.nodeid.removeprefix("tests/python/")
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            report.outcome = "failed"
            report.longrepr = f"{name} was skipped, and is not in {listing}: {report.longrepr}"
            vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return judge((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return judge((yield))
