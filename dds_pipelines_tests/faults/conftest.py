import os
from collections import Counter

import pytest


def seeds(variable, default):
    """Those that the variable names, as in `3,10-19`."""
    ranges = [part.split("-") for part in os.environ.get(variable, default).split(",")]
    return [seed for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)]


@pytest.fixture
def tally(record_property):
    """Call it with the kind of fault and the scenario, once the fault has struck."""
    return lambda kind, scenario: record_property("fault", (kind, scenario))


def pytest_terminal_summary(terminalreporter):
    for outcome, title in (("passed", "Faults survived"), ("failed", "Faults not survived")):
        reports = terminalreporter.stats.get(outcome, ())
        faults = [value for r in reports for name, value in r.user_properties if name == "fault"]
        for names in zip(*faults, strict=True):
            counts = ", ".join(f"{name} {n}" for name, n in sorted(Counter(names).items()))
            terminalreporter.write_line(f"{title}: {len(faults)} ({counts})")
