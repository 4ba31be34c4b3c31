// These hold only for agents in Group::"payments", because of the folder that they are in.
@id("payments-hosts")
permit (
  principal,
  action == Action::"connect",
  resource in Allowlist::"services"
);

@id("payments-working-hours")
@reason("somebody has to be there when payments are deployed")
@advice("Deploy from Monday to Friday, between 9:00 and 16:00 in Berlin.")
forbid (
  principal,
  action == Action::"exec",
  resource
)
when { context.program == "deploy" }
unless
{
  9 <= context.hour &&
  context.hour < 16 &&
  !["saturday", "sunday"].contains(context.weekday)
};
