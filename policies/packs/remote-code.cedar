// Code that is downloaded and run in one step, where nobody can look at it first.

@id("remote-code")
@reason("it runs code straight from the network")
@advice("Download it to a file, read it, and then run the file.")
forbid (principal, action == Action::"exec", resource)
when {
  context.runs_input &&
  context.fed_by.containsAny([
    "curl", "wget", "fetch", "http", "https", "xh", "aria2c", "nc", "ncat", "netcat", "socat", "telnet", "ssh",
    "openssl s_client"
  ])
};

@id("remote-shell")
@reason("it hands a shell to the other end of a connection")
@advice("Run commands through the sandbox's own API.")
forbid (principal, action == Action::"exec", resource)
when {
  ["nc", "ncat", "netcat"].contains(context.program) &&
  context.flags.containsAny(["-e", "-c", "--exec", "--sh-exec", "--lua-exec"])
};
