"""Several accounts of one provider behind one port and their keys."""

import contextlib

import local_provider
import pytest
from harness.drivers import DRIVERS
from harness.sdks import account
from local_provider import KEY, eventually


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    with local_provider.running(tmp_path_factory.mktemp("second")) as provider:
        yield provider


def has(provider, box):
    return any(entry["sandbox"] == box.id for entry in provider.journal())


@pytest.mark.parametrize("driver", DRIVERS)
def test_an_agents_group_chooses_its_account(new_gateway, upstream, second, become, driver):
    research = account(driver.kind, second.urls[driver.kind]) | {"kind": driver.kind, "groups": ["research"]}
    gateway = new_gateway(providers={"research": research})
    for flags, used, unused in [([], upstream, second), (["--group=research"], second, upstream)]:
        become(gateway.agent(*flags))
        with driver() as box:
            assert box.run("echo here") == (0, "here\n")
        assert has(used, box) and not has(unused, box)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_key_rotates_without_a_restart(new_gateway, become, tmp_path, driver):
    (key := tmp_path / "key").write_text("revoked")
    become(new_gateway(providers={driver.kind: {"api_key": {"file": key}}}).agent())
    with pytest.raises(Exception, match="(?i)invalid|unauthorized"):
        driver()
    key.write_text(KEY + "\n")

    def made():
        with contextlib.suppress(Exception):
            return driver()

    with eventually(made) as box:
        assert box.run("true") == (0, "")
