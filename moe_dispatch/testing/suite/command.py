"""Chooses the backends that `python -m moe_dispatch.testing` tests, and gives the verdict on each."""

from collections import Counter, defaultdict

import pytest

from moe_dispatch import InvalidInputError
from moe_dispatch.base.devices import target_of
from moe_dispatch.runtime import registry
from moe_dispatch.runtime.selection import obstacles, parse_request
from moe_dispatch.testing.cases import DEVICE

pytest_plugins = ["moe_dispatch.testing.suite.fixtures"]


def pytest_addoption(parser):
    parser.getgroup("moe_dispatch").addoption(
        "--backend", metavar="NAMES", help="the backends to test: a,b. By default all that can run here"
    )


def pytest_configure(config):
    named = config.getoption("--backend")
    config.pluginmanager.register(Tally(backends_to_test(named), were_named=named is not None))


def backends_to_test(named):
    installed = registry.installed()
    try:
        names = installed.backends if named is None else dict.fromkeys(parse_request(named).names)
    except InvalidInputError as error:
        raise pytest.UsageError(f"--{error}") from None
    against = {name: "; ".join(obstacles(installed.backends[name], target_of(DEVICE))) for name in names}
    if named and (reasons := [f"{name} {why}" for name, why in against.items() if why]):
        hint = ". To test on the CPU, set CUDA_VISIBLE_DEVICES to nothing" if DEVICE.type == "cuda" else ""
        raise pytest.UsageError(f"--backend must name backends that can run here, but {'; '.join(reasons)}{hint}")
    if not named and installed.failures:  # The plugin that was meant must not be passed over.
        failures = "; ".join(f"the plugin {name} failed to load: {why}" for name, why in installed.failures.items())
        raise pytest.UsageError(f"{failures}. Pass --backend to test the others")
    return [name for name, why in against.items() if not why]


class Tally:
    def __init__(self, backends, were_named):
        self.backends, self.were_named = backends, were_named
        self.outcomes, self.skips = defaultdict(Counter), defaultdict(Counter)
        self.untested = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("backend", self.backends)

    def pytest_itemcollected(self, item):
        item.user_properties.append(("backend", item.callspec.params["backend"]))  # These cross xdist's processes.

    def pytest_runtest_logreport(self, report):
        backend = dict(report.user_properties).get("backend")
        if report.when == "call" or not report.passed:
            self.outcomes[backend][report.outcome] += 1
        if report.skipped:
            self.skips[backend].update(report.longrepr[2].removeprefix("Skipped: ").split("; "))

    def pytest_sessionfinish(self, session):
        if session.exitstatus != pytest.ExitCode.OK or session.config.option.collectonly:
            return
        idle = [name for name in self.backends if not self.outcomes[name]["passed"]]
        if idle and (self.were_named or idle == self.backends) and not hasattr(session.config, "workerinput"):
            self.untested, session.exitstatus = idle, pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter):
        for name in (name for name in self.backends if self.outcomes[name]):
            counts = ", ".join(f"{self.outcomes[name][kind]} {kind}" for kind in ("passed", "failed", "skipped"))
            terminalreporter.section(f"{name} on {target_of(DEVICE)}: {counts}")
            for reason, count in self.skips[name].most_common():
                terminalreporter.line(f"{count:6} skipped: {reason}")
        for name in self.untested:
            terminalreporter.line(f"ERROR: no case ran on {name}, so nothing was checked", red=True, bold=True)
