"""LangChain's standard tests of a sandbox, at the provider that PROVIDER names."""

import os

import pytest
from deep_agents import backend
from langchain_tests import integration_tests


class TestSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with backend(os.environ["PROVIDER"]) as sandbox:
            yield sandbox

    @pytest.fixture(autouse=True)
    def directory(self, sandbox, sandbox_test_root):
        """The tests upload to a new directory, and the local provider's `Sandbox.open` makes none."""
        if os.environ["PROVIDER"] == "modal":
            sandbox.execute(f"mkdir -p {sandbox_test_root}")
