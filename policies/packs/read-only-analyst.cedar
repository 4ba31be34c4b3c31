// Agents in the group "analysts" may look at a sandbox but not change it. Use it with the baseline pack.

@id("analyst-no-changes")
@reason("analysts have read-only access")
@advice("Read files, and print results instead of saving them.")
forbid (
  principal in Group::"analysts",
  action in [
    Action::"writeFile", Action::"deleteFile", Action::"runCode", Action::"connect", Action::"exposePort",
    Action::"snapshot"
  ],
  resource
)
// Under the guard: `git status` refreshes its index, and `sort` spills to temporary files.
unless {
  action in [Action::"writeFile", Action::"deleteFile"] && context.stage == "runtime" && context.program_path == "" &&
  ((context.program == "git" && (context.path like "*/.git/index" || context.path like "*/.git/index.lock")) ||
   (context.program == "sort" && context.path like "/tmp/sort*"))
};

@id("analyst-programs")
@reason("analysts may run only programs that read")
@advice("Use cat, grep, find, head, jq, sort, wc, git log and the like.")
forbid (principal in Group::"analysts", action == Action::"exec", resource)
unless {
  !context.opaque && context.program_path == "" &&
  !context.env_names.containsAny(["PATH", "BASH_ENV", "ENV", "LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT"]) &&
  ([
     "", ":", "[", "basename", "cat", "cd", "cmp", "column", "comm", "cut", "date", "df", "diff", "dirname", "du", "echo",
     "false", "file", "find", "grep", "head", "id", "jq", "ls", "md5sum", "nl", "od", "paste", "printf", "pwd", "realpath",
     "rg", "sha256sum", "sort", "stat", "tac", "tail", "test", "tr", "true", "uname", "uniq", "wc", "which", "whoami",
     "zcat"
   ].contains(context.program) ||
   // The text that a shell is given is decided in its turn. A script file would not be.
   (["bash", "sh"].contains(context.program) && context.flags.contains("-c")) ||
   (context.program == "git" && !context.flags.contains("-c") &&
    ["blame", "diff", "log", "ls-files", "rev-parse", "shortlog", "show", "status"].contains(context.subcommand)))
}
// What those programs start by themselves, which only the guard sees.
unless {
  context.stage == "runtime" &&
  ((context.program_path == "" && (["less", "pager"].contains(context.program) || context.command like "gzip -cd*")) ||
   (context.program_path like "/usr/*/git-core/git" && ["diff", "status"].contains(context.subcommand)))
};
