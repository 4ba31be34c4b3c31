"""Runs a program from `frameworks/` in its framework's own environment."""

import os
import subprocess
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "frameworks"
ENVIRONMENTS = Path(__file__).parents[3] / "target/test-tools/frameworks"
QUIET = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


def run(environment, arguments, env, home):
    """It gets none of this machine's variables, and so none of its keys or proxies."""
    python = ENVIRONMENTS / environment / "bin/python"
    assert python.exists(), f"{python} is missing: tests/run installs it"
    env = QUIET | {"PATH": os.environ["PATH"], "HOME": str(home)} | env
    return subprocess.run([python, *arguments], env=env, cwd=home, capture_output=True, text=True)
