"""Inspect's self-check of a sandbox, at the provider that PROVIDER names."""

import os

import pytest
import scene  # noqa: F401
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def sandbox_env():
    kind = registry_find_sandboxenv(os.environ["PROVIDER"])
    await kind.task_init("check", None)
    made = await kind.sample_init("check", None, {})
    yield made["default"]
    await kind.sample_cleanup("check", None, made, False)
