@id("research-hosts")
permit (
  principal,
  action == Action::"connect",
  resource in Allowlist::"services"
);

// This is above the ceiling. It counts only for as long as the organisation's exception does.
@id("research-models")
permit (
  principal == Agent::"spiffe://corp.test/research/trainer",
  action == Action::"connect",
  resource == Host::"huggingface.co"
)
when { context.now < datetime("2099-03-30") };

@id("research-small-gpus")
@reason("larger GPUs are booked by a person")
forbid (
  principal,
  action == Action::"createSandbox",
  resource
)
unless { ["", "T4", "L4"].contains(context.gpu) };
