//! The setting to change for each failure that has a known cause.

/// The provider's kind, the check, and words of the failure, of which an empty one matches all. The first match counts.
const ADVICE: [(&str, &str, &str, &str); 17] = [
    ("", "credentials", "", "Check api_key, and api_key_id if the provider has one."),
    ("", "", "An operator", ""),
    ("", "", "an operator", ""),
    ("e2b", "", "not enabled for this team", "Set options.egress = \"address\", or ask E2B to enable egressProxy."),
    (
        "daytona",
        "",
        "Network access is restricted",
        "Set options.v0_plan to the organisation's tier: \"tier-1\" or \"tier-2\".",
    ),
    (
        "daytona",
        "create",
        "answered 404",
        "If the account has only one of Daytona's APIs, give --api. Otherwise check api_url and options.v0_api_url.",
    ),
    (
        "daytona",
        "firewall",
        "reached",
        "If the server is Daytona's open-source one, set options.v0_plan = \"self-hosted\".",
    ),
    ("docker", "firewall", "reached", "Give options.network an internal network, and the config an [egress]."),
    ("", "", "not found in the sandbox", "Give --template one that has bash and curl."),
    ("", "create", "cannot be reached", "Check api_url, and [upstream] if this machine needs a proxy or a CA."),
    ("", "create", "", "Check api_url, the account's limits, and that --template exists there."),
    ("", "proxy", "", "Start the gateway, and give egress.address one that the provider's sandboxes can reach."),
    ("", "guard", "", "The guard needs egress.address. To do without it, add \"guard\" to accept_gaps."),
    (
        "",
        "dns",
        "",
        "Use the egress proxy, which looks names up itself, or add \"dns\" to accept_gaps if the provider has that gap.",
    ),
    ("", "granted", "", "Give --probe a public URL that is up. With [egress], the gateway has to be running."),
    ("", "refusal", "", "Keep the default packs in packs.toml, or narrow the rule that permits this."),
    ("", "delete", "", "Delete the sandbox in the provider's own console."),
];
const OTHERWISE: &str = "No setting is known to change this. Please report it, with the output of doctor --json.";

/// `None` if the failure names its setting itself.
pub fn advice(kind: &str, check: &str, failure: &str) -> Option<&'static str> {
    let is = |wanted: &str, given| wanted.is_empty() || wanted == given;
    let found = ADVICE.iter().find(|it| is(it.0, kind) && is(it.1, check) && failure.contains(it.2));
    Some(found.map_or(OTHERWISE, |it| it.3)).filter(|advice| !advice.is_empty())
}
