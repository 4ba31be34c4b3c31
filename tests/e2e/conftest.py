import contextlib
import functools

import local_provider
import pytest
from harness import STORES, Gateway
from harness.docker_engine import NEEDS_ROOT


def pytest_terminal_summary(terminalreporter):
    left_out = [report for report in terminalreporter.stats.get("skipped", []) if NEEDS_ROOT in str(report.longrepr)]
    if left_out:
        terminalreporter.write_line(f"NOT RUN: {len(left_out)} tests, since {NEEDS_ROOT}.", yellow=True, bold=True)


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """The local provider that gateways stand in front of. Its journal says what reached it."""
    with local_provider.running(tmp_path_factory.mktemp("provider")) as provider:
        yield provider


@pytest.fixture(scope="session")
def shared_gateway_on(tmp_path_factory, upstream):
    """Keeps one gateway for each store. pytest would restart a parametrised fixture at each change of store."""
    with contextlib.ExitStack() as running:

        @functools.cache
        def start(store):
            return running.enter_context(Gateway(tmp_path_factory.mktemp("gateway"), upstream, store))

        yield start


@pytest.fixture(scope="session", params=STORES)
def gateway(request, shared_gateway_on):
    """A gateway with the default packs, on each store. Tests share it, each with agents of its own."""
    return shared_gateway_on(request.param)


@pytest.fixture
def new_gateway(tmp_path_factory, upstream):
    """Starts a gateway for this test alone, with `Gateway`'s arguments."""
    with contextlib.ExitStack() as running:

        def start(provider=upstream, **options):
            return running.enter_context(Gateway(tmp_path_factory.mktemp("gateway"), provider, **options))

        yield start


@pytest.fixture
def become(monkeypatch):
    """Makes the SDKs in this process, and its children, the given agent."""

    def become(agent):
        for name, value in agent.env.items():
            monkeypatch.setenv(name, value)
        return agent

    return become


@pytest.fixture
def agent(gateway, become):
    return become(gateway.agent())
