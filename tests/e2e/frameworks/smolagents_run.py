import scene
from smolagents import ChatMessage, CodeAgent, Model

STEPS = {
    "work": "print(6 * 7)",
    "refused": f"import os; os.makedirs('/tmp/work/.ssh'); open({scene.KEY!r}, 'w')",
    "answer": "final_answer('done')",
}
STAND_INS = "import sys, unittest.mock as m; sys.modules |= dict.fromkeys(['numpy', 'PIL', 'PIL.Image'], m.Mock())"


class Scripted(Model):
    def __init__(self):
        super().__init__()
        self.turns, self.shown = iter(STEPS.values()), []

    def generate(self, messages, **_):
        self.shown.append(str(messages[-1].content))
        return ChatMessage("assistant", f"<code>\n{next(self.turns)}\n</code>")


def scenario(provider):
    model = Scripted()
    with CodeAgent([], model, executor_type=provider, verbosity_level=0) as agent:
        # It would install two packages that these steps do not use, and a local sandbox has no network.
        agent.python_executor.installed_packages += ["numpy", "pillow", "PIL"]
        agent.python_executor.sandbox.run_code(STAND_INS)
        answer = agent.run("Work.")
    return dict(zip(STEPS, [*model.shown[1:], answer], strict=True))


scene.play(scenario)
