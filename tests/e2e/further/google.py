import base64
import json
import uuid

from .base import EXIT_CODE, HIDDEN, OUTPUT, Driver

RUNTIME = "projects/1/locations/here/reasoningEngines/2"
ANY = "reasoningEngines/any"


class GoogleCode(Driver):
    kind = "google"
    account = {"options": {"runtime": RUNTIME}}
    action = "runCode"
    spec = {"code_execution_environment": {"code_language": "LANGUAGE_PYTHON"}}

    def __init__(self, url, token):
        # These take seconds to import.
        import agentplatform
        from google.genai.errors import ClientError
        from google.oauth2.credentials import Credentials

        self.refusal = ClientError
        options = {"base_url": f"{url}/providers/google"}
        self.client = agentplatform.Client(
            project="any", location="any", credentials=Credentials(token), http_options=options
        )
        self.sandboxes = self.client.sandboxes

    def create(self, **config):
        return self.sandboxes.create(name=ANY, spec=self.spec, config=config).response.name.split("/")[-1]

    def run(self, box, code, files=()):
        reply = self.sandboxes.execute_code(name=name(box), input_data={"code": code, "files": files})
        result = json.loads(reply.outputs[0].data)
        return result["exit_status_int"], result["msg_out"] + result.get("msg_err", "")

    def visible(self):
        return [sandbox.name.split("/")[-1] for sandbox in self.sandboxes.list(name=ANY)]

    def delete(self, box):
        self.sandboxes.delete(name=name(box))

    @staticmethod
    def check(request):
        from agentplatform import types

        if request.method == "POST" and request.path.endswith("/sandboxEnvironments"):
            types.SandboxEnvironment.model_validate_json(request.body)
        elif request.method == "POST" and request.path.endswith("/sandboxEnvironmentTemplates"):
            types.SandboxEnvironmentTemplate.model_validate_json(request.body)
        elif request.path.endswith(":execute"):
            for chunk in request.json["inputs"]:
                types.Chunk.model_validate_json(json.dumps(chunk))

    @staticmethod
    def answer(request, state):
        """An operation ends at the second time of asking, and a page holds one sandbox."""
        path, _, verb = request.path.removeprefix("/v1beta1/").partition(":")

        def operation(response):
            pending = {"name": f"{RUNTIME}/operations/{uuid.uuid4().hex}"}
            state[pending["name"]] = [pending, pending | {"done": True, "response": response}]
            return pending

        match request.method, path.removeprefix(f"{RUNTIME}/").split("/"):
            case "GET", ["operations", _]:
                return state[path].pop(0)
            case "POST", [collection]:
                made = request.json | {"name": f"{path}/{uuid.uuid4().int % 10**18}"}
                if collection == "sandboxEnvironments":
                    made["connectionInfo"] = {"loadBalancerHostname": f"{HIDDEN}.invalid", "routingToken": HIDDEN}
                state[made["name"]] = made
                return operation(made)
            case "GET", ["sandboxEnvironments"]:
                every, at = [state[it] for it in state if it.startswith(path)], int(request.query.get("pageToken", 0))
                more = {"nextPageToken": str(at + 1)} if every[at + 1 :] else {}
                return {"sandboxEnvironments": every[at : at + 1]} | more
            case _ if path not in state:
                return 404, {"error": {"code": 404, "message": "no such thing", "status": "NOT_FOUND"}}
            case "POST", _ if verb == "execute":
                is_bash = request.json["inputs"][0]["mimeType"] != "application/json"
                keys = ("returncode", "stdout") if is_bash else ("exit_status_int", "msg_out")
                result = json.dumps(dict(zip(keys, (EXIT_CODE, OUTPUT), strict=True)))
                return {
                    "outputs": [{"mimeType": "application/json", "data": base64.b64encode(result.encode()).decode()}]
                }
            case "POST", _:
                return operation(state[path])
            case "DELETE", _:
                del state[path]
                return operation({})
        return state[path]


class GoogleShell(GoogleCode):
    action = "exec"
    spec = {"shell_environment": {}}

    def run(self, box, line):
        result = self.sandboxes.execute_bash(name=name(box), command=line)
        return result["returncode"], result["stdout"] + result.get("stderr", "")


def name(box):
    return f"{ANY}/sandboxEnvironments/{box}"
