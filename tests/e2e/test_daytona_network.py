"""Daytona's network rules on each kind of account: its tiers, its own server, and a v2 policy that lags or fails."""

import json

import pytest
from daytona import v0, v2
from harness.drivers import DaytonaV0, DaytonaV2
from local_provider import eventually

GRANT = '@id("listed") permit (principal, action == Action::"connect", resource in Allowlist::"listed");'


@pytest.fixture
def granted(new_gateway, become):
    """A gateway whose one agent is granted these hosts. `regrant` changes them, and `shown` is its first sandbox."""

    def start(*hosts, **account):
        files = {"own.cedar": GRANT, "allowlists.toml": f"listed.hosts = {json.dumps(hosts)}"}
        gateway = new_gateway(policies=files, providers={"daytona": account})
        agent, lists = become(gateway.agent()), gateway.directory / "policies/allowlists.toml"
        gateway.regrant = lambda *hosts: lists.write_text(f"listed.hosts = {json.dumps(hosts)}")
        gateway.shown = lambda: gateway.json("agents", "show", agent.id)[0]["sandboxes"][0]
        return gateway

    return start


def rules(box):
    box.box.refresh_data()
    return box.box.network_block_all, box.box.network_allow_list or None, box.box.domain_allow_list or None


@pytest.mark.parametrize(
    ("hosts", "account", "complaint"),
    [
        (["a.test"], {"options": {"v0_plan": "tier-1"}}, r'tiers 1 and 2 take no allowlist.*\["network"\]'),
        (["a.test"], {"options": None}, r'self-hosted Daytona ignores a list of names.*\["names"\]'),
        (["*.a.test"], {"accept_gaps": None}, r'also opens a.test.*\["wildcards"\]'),
        (
            [f"192.0.2.{2 * number}" for number in range(11)],
            {},
            "at most 10 address ranges, and this sandbox would have 11",
        ),
    ],
)
def test_what_v0_would_refuse_or_not_enforce_is_refused_by_name(granted, hosts, account, complaint):
    granted(*hosts, **account)
    pytest.raises(v0.DaytonaError, DaytonaV0).match(complaint)


def test_what_v0_can_take_is_sent_in_a_form_that_it_takes(granted):
    granted("*.a.test", "a.test", "under_score.test", accept_gaps=None)
    with DaytonaV0() as box:
        assert rules(box) == (False, None, "*.a.test,a.test")
    granted(*(f"192.0.2.{number}" for number in range(16)))
    with DaytonaV0() as box:
        assert rules(box) == (False, "192.0.2.0/28", None)


def test_a_self_hosted_server_stays_closed_to_names(granted, upstream):
    granted("a.test", options=None, accept_gaps=["names"])
    with upstream.switched("daytona-self-hosted"), DaytonaV0() as box:
        assert rules(box) == (True, None, None)


def test_on_a_low_tier_a_sandbox_is_made_forked_and_started_again(granted, upstream):
    gateway = granted(options={"v0_plan": "tier-2"})
    with upstream.switched("daytona-low-tier"), DaytonaV0() as box:
        box.box._experimental_fork().delete()
        box.box.stop()
        gateway.regrant("a.test")

        def is_granted_now():
            try:
                DaytonaV0().delete()
            except v0.DaytonaError as refusal:
                return "take no allowlist" in str(refusal)

        eventually(is_granted_now)
        box.box.start()
        assert rules(box) == (True, None, None) and box.run("true") == (0, "")


def test_a_blocked_v0_sandbox_starts_with_the_names_that_are_granted_since(granted):
    gateway = granted("a.test")
    with DaytonaV0() as box:
        gateway.regrant()
        eventually(lambda: rules(box) == (True, None, None))
        gateway.regrant("b.test")

        def restarted():
            box.box.stop()
            box.box.start()
            return rules(box)

        eventually(lambda: restarted() == (False, None, "b.test"))


def test_a_v2_policy_counts_only_once_it_is_applied(granted, upstream):
    gateway = granted("a.test", "b.test", "c.test")
    with DaytonaV2() as box:
        with upstream.switched("daytona-slow-policy"):
            fork = box.box.fork()
            assert fork.get_network_policy().status == "applied"
            fork.delete()
        with upstream.switched("daytona-failing-policy"):
            pytest.raises(v2.DaytonaError, box.box.fork).match("could not apply")
            gateway.regrant("a.test")
            assert "the runner refused the rules" in eventually(lambda: gateway.shown().get("too_wide"))
            assert gateway.shown()["allowed_hosts"] == ["a.test", "b.test", "c.test"]
        eventually(lambda: box.box.get_network_policy().applied.allow_domains == ("a.test",))
        eventually(lambda: not gateway.shown().get("too_wide"))
