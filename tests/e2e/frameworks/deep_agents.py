import contextlib

import scene
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage

NOTE = "/tmp/work/note.txt"
STEPS = {
    "work": ("execute", {"command": scene.WORK}),
    "refused": ("execute", {"command": scene.REFUSED}),
    "write": ("write_file", {"file_path": NOTE, "content": "first draft"}),
    "edit": ("edit_file", {"file_path": NOTE, "old_string": "first", "new_string": "second"}),
    "read": ("read_file", {"file_path": NOTE}),
    "list": ("ls", {"path": "/tmp/work"}),
    "find": ("glob", {"pattern": "*.txt", "path": "/tmp/work"}),
    "search": ("grep", {"pattern": "second", "path": "/tmp", "glob": "work/*.txt"}),
    "refused read": ("read_file", {"file_path": scene.KEY}),
}


@contextlib.contextmanager
def backend(provider):
    if provider == "e2b":
        from e2b import Sandbox
        from langchain_e2b import E2BSandbox

        box = Sandbox.create()
        yield E2BSandbox(sandbox=box)
        box.kill()
    elif provider == "daytona":
        from daytona import Daytona
        from langchain_daytona import DaytonaSandbox

        box = Daytona().create()
        yield DaytonaSandbox(sandbox=box)
        box.delete()
    else:
        import modal
        from langchain_modal import ModalSandbox

        box = modal.Sandbox.create(app=modal.App.lookup("tests", create_if_missing=True), timeout=1800)
        yield ModalSandbox(sandbox=box)
        box.terminate()


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def scenario(provider):
    turns = [AIMessage("", tool_calls=[{"id": id, "name": name, "args": args}]) for id, (name, args) in STEPS.items()]
    with backend(provider) as sandbox:
        agent = create_deep_agent(model=Scripted(messages=iter([*turns, AIMessage("done")])), backend=sandbox)
        messages = agent.invoke({"messages": "Work."})["messages"]
    return {message.tool_call_id: str(message.content) for message in messages if isinstance(message, ToolMessage)}


if __name__ == "__main__":
    scene.play(scenario)
