// Ordinary work in the agent's own sandboxes. It permits no network access, no account-level call, and nothing on
// another agent's sandbox or snapshot.

@id("create-sandbox")
permit (principal, action == Action::"createSandbox", resource)
unless { resource has owner && resource.owner != principal };

@id("own-sandbox")
permit (
  principal,
  action in [
    Action::"exec", Action::"runCode", Action::"sendInput",
    Action::"readFile", Action::"writeFile", Action::"deleteFile", Action::"listFiles",
    Action::"exposePort", Action::"snapshot", Action::"manageSandbox", Action::"deleteSandbox", Action::"inspect"
  ],
  resource
)
when { resource.owner == principal };

// In a command, localhost is the sandbox itself. At the egress proxy it would be the gateway.
@id("own-loopback")
permit (principal, action == Action::"connect", resource)
when {
  context.stage == "command" &&
  (resource in Domain::"localhost" ||
   resource in [Host::"127.0.0.1", Host::"127.0.0.2", Host::"127.0.1.1", Host::"0.0.0.0", Host::"::1", Host::"::"])
};

// A tunnel or a signed or public link carries traffic that is not recorded, and suspending the agent does not close it.
@id("direct-link")
@reason("it would open a way into the sandbox that leads around the gateway")
@advice("Reach the port through the gateway where the provider allows it, or ask for this agent to join the group port-publishers.")
forbid (principal, action == Action::"manageSandbox", resource)
when { context.verb == "publish-port" }
unless { principal in Group::"port-publishers" };
