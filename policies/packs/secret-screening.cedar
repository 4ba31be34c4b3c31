// Secrets are masked in what an agent reads, and refused in a request to a host that the egress proxy inspects.

@id("mask-secrets")
@mode("mask")
@alert("low")
forbid (principal, action == Action::"disclose", resource)
when { context.channel != "egress" && context.findings.containsAny(["secret", "private-key"]) };

@id("no-secrets-out")
@alert("high")
@reason("the request holds a credential")
@advice("Leave it out. If this host needs a credential, ask for one that the egress proxy adds to the request.")
forbid (principal, action == Action::"disclose", resource)
when { context.channel == "egress" && context.findings.containsAny(["secret", "private-key", "decoy"]) };
