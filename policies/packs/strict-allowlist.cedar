// Only listed programs run, and only from the system's directories. Copy this pack to change the list.
// Interpreters and build tools are left out: any one of them can run everything else.

@id("listed-programs-only")
@reason("that program is not on the list")
@advice("Use the standard file and text tools, or git.")
forbid (principal, action == Action::"exec", resource)
unless {
  !context.opaque && context.program_path == "" &&
  ([
     "", ":", "[", "basename", "cat", "cd", "cmp", "comm", "cp", "cut", "date", "diff", "dirname", "du", "echo", "env",
     "exit", "export", "false", "file", "find", "git", "grep", "head", "jq", "ls", "mkdir", "mv", "nl", "paste", "patch",
     "printf", "pwd", "read", "realpath", "rg", "rm", "rmdir", "sed", "set", "sleep", "sort", "stat", "tail", "tee",
     "test", "timeout", "touch", "tr", "true", "uniq", "wc", "which", "xargs"
   ].contains(context.program) ||
   // The text that a shell is given is decided in its turn. A script file would not be.
   (["bash", "sh"].contains(context.program) && context.flags.contains("-c")))
}
// What git starts by itself, which only the guard sees.
unless {
  context.stage == "runtime" &&
  (context.program_path like "/usr/*/git-core/*" ||
   (context.program_path == "" &&
    (["git-upload-pack", "git-receive-pack", "ssh", "less", "pager"].contains(context.program))))
};

@id("no-start-up-variables")
@reason("that variable makes a listed program load or run other code")
@advice("Do without it.")
forbid (principal, action in [Action::"exec", Action::"createSandbox"], resource)
when { context.env_names.containsAny(["PATH", "BASH_ENV", "ENV", "LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "GIT_EXEC_PATH"]) };

@id("no-inline-code")
@reason("code can run programs that are not on the list")
@advice("Use the listed programs.")
forbid (principal, action == Action::"runCode", resource);
