@id("support-no-whoami")
@reason("support's agents have no need to look at their own account")
forbid (
  principal,
  action == Action::"exec",
  resource
)
when { context.program == "whoami" };
