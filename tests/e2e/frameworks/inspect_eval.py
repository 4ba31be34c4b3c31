import tempfile

import scene
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor, tool
from inspect_ai.util import sandbox

NOTE = "/tmp/work/note.txt"
STEPS = {
    "work": ("bash", {"command": scene.WORK}),
    "refused": ("bash", {"command": scene.REFUSED}),
    "input": ("script", {"text": "echo $((6 * 7))"}),
    "refused input": ("script", {"text": scene.REFUSED}),
    "write": ("text_editor", {"command": "create", "path": NOTE, "file_text": "second draft"}),
    "read": ("text_editor", {"command": "view", "path": NOTE}),
}


@tool
def script():
    async def execute(text: str) -> str:
        """Gives a script to bash as its input.

        Args:
            text: The script.
        """
        done = await sandbox().exec(["bash"], input=text)
        return done.stdout + done.stderr

    return execute


def scenario(provider):
    turns = [ModelOutput.for_tool_call("model", name, args, tool_call_id=id) for id, (name, args) in STEPS.items()]
    turns.append(ModelOutput.from_content("model", "done"))
    for turn in turns:
        # Otherwise Inspect downloads a tokenizer to count with.
        turn.usage = ModelUsage()
    task = Task([Sample("Work.")], solver=[use_tools(bash(), script(), text_editor()), generate()], sandbox=provider)
    with tempfile.TemporaryDirectory() as logs:
        (log,) = eval(task, model=get_model("mockllm/model", custom_outputs=turns), log_dir=logs, display="none")
        assert log.status == "success", log.error.traceback
        results = [message for message in log.samples[0].messages if message.role == "tool"]
    return {result.tool_call_id: result.text + (result.error.message if result.error else "") for result in results}


scene.play(scenario)
