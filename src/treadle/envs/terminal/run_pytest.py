"""Runs a task's pytest file in the verifier view, under whatever Python 3 the image has.

It counts results through pytest's hooks, never from printed text, and reads no settings or
plugins from the places that an agent can write.
"""

import os
import sys


class Tally:
    def __init__(self) -> None:
        self.called: set[str] = set()
        self.failed: set[str] = set()
        self.all: set[str] = set()

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        self.all.add(report.nodeid)
        if report.failed:
            self.failed.add(report.nodeid)
        elif report.passed and report.when == "call":
            self.called.add(report.nodeid)


if __name__ == "__main__":
    tools, test_file = sys.argv[1:]
    sys.path.append(tools)  # Last, so that the image's own pytest wins.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import pytest

    tally = Tally()
    options = ["-q", "--tb=line", "--capture=sys", "-p", "no:cacheprovider", "-c", os.devnull]
    status = pytest.main([*options, "--rootdir=/tests", "--confcutdir=/tests", test_file], [tally])
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        passed = len(tally.called - tally.failed)
        share = 1 if passed and status == pytest.ExitCode.OK else passed / len(tally.all)
        with open("/logs/verifier/reward.txt", "w") as file:  # noqa: PTH123
            file.write(str(share))
