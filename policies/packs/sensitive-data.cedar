// Once a sandbox has read credentials or customer data, it reaches only the hosts in the allowlist `trusted`.
// The two marking rules permit nothing: they matter where other rules let those files be read.

@id("mark-secrets")
@mode("mark")
@mark("read-secrets")
permit (principal, action == Action::"readFile", resource)
when {
  context.path like "*/.env" || context.path like "*/.env.*" || context.path like "*.key" ||
  context.path like "*/secrets/*" || context.path like "*/credentials*" || context.path like "*/.ssh/id_*" ||
  context.path like "*/.aws/*" || context.path like "*/.kube/*" || context.path like "*/.netrc"
}
unless { context.path like "*/.env.example" || context.path like "*.pub" }
// A library has modules with such names, and the guard sees them being loaded.
unless {
  context.stage == "runtime" &&
  (context.path like "/usr/lib/*" || context.path like "/usr/local/lib/*" || context.path like "*/site-packages/*" ||
   context.path like "*/node_modules/*")
};

@id("mark-customer-data")
@mode("mark")
@mark("read-customer-data")
permit (principal, action == Action::"readFile", resource)
when { context.path like "*/customer*" || context.path like "*/pii/*" || context.path like "*/phi/*" }
unless {
  context.stage == "runtime" &&
  (context.path like "/usr/lib/*" || context.path like "/usr/local/lib/*" || context.path like "*/site-packages/*" ||
   context.path like "*/node_modules/*")
};

@id("no-egress-after-sensitive-read")
@reason("this sandbox has read credentials or customer data")
@advice("Fetch what you need before reading such files, or use a new sandbox for the network.")
forbid (principal, action == Action::"connect", resource)
when { context.sandbox.marks.containsAny(["read-secrets", "read-customer-data"]) }
unless {
  resource in Allowlist::"trusted" ||
  (context.stage == "command" && resource in [Host::"localhost", Host::"127.0.0.1", Host::"::1"])
};
