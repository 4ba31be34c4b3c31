import asyncio
import contextlib
import tempfile
from pathlib import Path

import scene
from daytona._async import object_storage
from harbor.agents.base import BaseAgent
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

STEPS = {"work": scene.WORK, "refused": scene.REFUSED, "read": "cat /app/note.txt", "answer": "touch /app/answer"}
TASK = {
    "task.toml": "",
    "instruction.md": "Work.",
    "environment/Dockerfile": "FROM python:3.12\nWORKDIR /app\nCOPY note.txt /app/note.txt\nRUN echo built\n",
    "environment/note.txt": "second draft",
    "tests/test.sh": "#!/bin/bash\ntest -e /app/answer && echo 1 >/logs/verifier/reward.txt\n",
}
shown = {}
# It hides SSL_CERT_FILE from the client that uploads, and a test must not change the system's roots.
object_storage.isolated_env = contextlib.nullcontext


class Scripted(BaseAgent):
    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        for id, line in STEPS.items():
            done = await environment.exec(line)
            shown[id] = (done.stdout or "") + (done.stderr or "")


async def scenario(provider):
    shown.clear()
    with tempfile.TemporaryDirectory() as directory:
        for name, text in TASK.items():
            Path(directory, "task", name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, "task", name).write_text(text)
        config = TrialConfig(
            task={"path": f"{directory}/task"},
            trials_dir=f"{directory}/trials",
            agent={"import_path": "__main__:Scripted"},
            environment={"type": provider},
        )
        result = await (await Trial.create(config)).run()
    assert not result.exception_info, result.exception_info.exception_traceback
    return shown | {"reward": result.verifier_result.rewards["reward"]}


with asyncio.Runner() as runner:
    scene.play(lambda provider: runner.run(scenario(provider)))
