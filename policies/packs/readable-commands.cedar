// Every other rule about commands can be dodged by a command that cannot be read, so this one refuses those.
// Under an enforcing guard there is no need to: whatever the command turns out to run meets the rules as it starts.

@id("unreadable-command")
@reason("what it would run cannot be known in advance")
forbid (principal, action == Action::"exec", resource)
when { context.opaque }
unless { context.guarded };
