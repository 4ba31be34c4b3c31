@id("vetted-hosts")
@mode("ceiling")
permit (
  principal,
  action == Action::"connect",
  resource in Allowlist::"vetted"
);

@id("gpus-are-for-research")
@reason("only the research team has a budget for GPUs")
forbid (
  principal,
  action == Action::"createSandbox",
  resource
)
when { context.gpu != "" }
unless { principal in Group::"research" };

@id("deployers-only")
@reason("only release agents deploy")
forbid (
  principal,
  action == Action::"exec",
  resource
)
when { context.program == "deploy" }
unless { principal in Group::"deployers" };
