import asyncio
import io
from pathlib import Path

import scene
from agents import RunConfig, Runner
from agents.extensions import sandbox as providers
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

STEPS = {"work": scene.WORK, "refused": scene.REFUSED, "read": "cat note.txt"}


def client_and_options(provider):
    if provider == "e2b":
        return providers.E2BSandboxClient(), providers.E2BSandboxClientOptions(sandbox_type="e2b")
    if provider == "daytona":
        return providers.DaytonaSandboxClient(), providers.DaytonaSandboxClientOptions()
    return providers.ModalSandboxClient(), providers.ModalSandboxClientOptions(app_name="tests")


async def scenario(provider):
    turns = [[function_call("exec_command", {"cmd": line}, call_id=id)] for id, line in STEPS.items()]
    model = ScriptedModel([*turns, [assistant_message("done")]])
    client, options = client_and_options(provider)
    manifest = Manifest(root="/tmp/workspace", entries={"note.txt": File(content=b"first draft")})
    session = await client.create(manifest=manifest, options=options)
    async with session:
        await session.write(Path("note.txt"), io.BytesIO(b"second draft"))
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        await Runner.run(SandboxAgent(name="worker", model=model, capabilities=[Shell()]), "Work.", run_config=config)
    await client.delete(session)
    return {item["call_id"]: str(item["output"]) for item in model.calls[-1].input if "output" in item}


scene.play(lambda provider: asyncio.run(scenario(provider)))
