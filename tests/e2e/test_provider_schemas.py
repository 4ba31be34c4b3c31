"""The bodies that the gateway writes itself, checked against the models that each provider generates for its SDK."""

import base64
import json
import re

import attrs
import pydantic
import pytest
from daytona.v2._gen.api.models.create_sandbox_request import CreateSandboxRequest
from daytona.v2._gen.api.models.set_sandbox_network_policy_request import SetSandboxNetworkPolicyRequest
from daytona.v2._gen.toolbox.models.create_process_request import CreateProcessRequest
from daytona_api_client import models as v0
from daytona_toolbox_api_client import models as v0_toolbox
from e2b.api.client import models as e2b
from harness import internet
from modal_proto import api_pb2, task_command_router_pb2

MODELS = {
    "POST /v2/sandboxes": e2b.NewSandboxV2,
    "PUT /sandboxes/[^/]+/network": e2b.SandboxNetworkUpdateConfig,
    "POST /sandboxes/[^/]+/fork": e2b.SandboxForkRequest,
    "POST /sandboxes/[^/]+/connect": e2b.ConnectSandbox,
    "POST /daytona.*/sandbox": v0.CreateSandbox,
    "POST /daytona.*/network-settings": v0.UpdateSandboxNetworkSettings,
    "POST /daytona.*/process/execute": v0_toolbox.ExecuteRequest,
    "POST /daytona.*/session/[^/]+/exec": v0_toolbox.SessionExecuteRequest,
    "POST /daytona.*/sandboxes": CreateSandboxRequest,
    "PUT /daytona.*/network-policy": SetSandboxNetworkPolicyRequest,
    "POST /daytona.*/processes": CreateProcessRequest,
}


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    """The doctor creates, runs, forks, narrows and resumes in every API."""

    def policies(*_):
        rule = '@id("site") permit (principal, action == Action::"connect", resource in Allowlist::"site");'
        return {"own.cedar": rule, "allowlists.toml": 'site.hosts = ["127.0.0.1"]'}

    with internet.world(tmp_path_factory.mktemp("schemas"), policies) as net:
        net.gateway.cli("doctor", f"--probe=http://files.test:{net.plain.server_port}/")
        return net.provider.journal()


def unknown_fields(value):
    """A generated model keeps what it does not know in `additional_properties`."""
    if isinstance(value, list):
        return [name for item in value for name in unknown_fields(item)]
    if not (attrs.has(type(value)) or isinstance(value, pydantic.BaseModel)):
        return []
    names = attrs.fields_dict(type(value)) if attrs.has(type(value)) else type(value).model_fields
    return [*getattr(value, "additional_properties", {}), *unknown_fields([getattr(value, name) for name in names])]


@pytest.mark.parametrize("route", MODELS)
def test_a_json_body_fits_its_model(journal, route):
    bodies = [json.loads(it["body"]) for it in journal if re.fullmatch(route, f"{it['method']} {it['path']}")]
    assert bodies
    for body in bodies:
        model = MODELS[route].from_dict(body)
        assert unknown_fields(model) == [] and body.keys() <= model.to_dict().keys(), body


def test_a_message_to_modal_has_only_the_fields_of_its_proto(journal):
    services = [it for file in (api_pb2, task_command_router_pb2) for it in file.DESCRIPTOR.services_by_name.values()]
    types = {f"/{it.full_name}/{method.name}": method.input_type for it in services for method in it.methods}
    sent = [entry for entry in journal if entry["provider"] == "modal"]
    assert {"SandboxCreate", "SandboxSetOutboundPolicyV2"} <= {entry["path"].split("/")[-1] for entry in sent}
    for entry in sent:
        message = types[entry["path"]]._concrete_class.FromString(base64.b64decode(entry["base64"]))
        size = message.ByteSize()
        message.DiscardUnknownFields()
        assert len(message.SerializeToString()) == size, entry["path"]
