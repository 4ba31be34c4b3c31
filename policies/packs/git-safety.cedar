// Git commands that lose work or dodge review. Ordinary commits and pushes stay allowed.

@id("git-force-push")
@reason("it overwrites or deletes history on the remote")
@advice("Push to a new branch, or use --force-with-lease on your own.")
forbid (principal, action == Action::"exec", resource)
when {
  context.program == "git" && context.subcommand == "push" &&
  (context.flags.containsAny(["--force", "--delete", "--mirror", "--prune"]) ||
   context.command like "* +*" || context.command like "* :*")
}
unless { context.flags.containsAny(["--dry-run", "--help"]) && !context.flags.contains("--no-dry-run") };

@id("git-push-main")
@reason("it pushes straight to the main branch")
@advice("Push a branch of your own and open a pull request.")
forbid (principal, action == Action::"exec", resource)
when {
  context.program == "git" && context.subcommand == "push" &&
  (context.args.containsAny(["main", "master", "refs/heads/main", "refs/heads/master", "--all"]) ||
   context.command like "*:main" || context.command like "*:main *" || context.command like "*:refs/heads/main*" ||
   context.command like "*:master" || context.command like "*:master *" || context.command like "*:refs/heads/master*")
}
unless { context.flags.containsAny(["--dry-run", "--help"]) && !context.flags.contains("--no-dry-run") };

@id("git-discard-work")
@reason("it throws away work that is not committed or merged")
@advice("Use `git stash`, or restore the files by name.")
forbid (principal, action == Action::"exec", resource)
when {
  context.program == "git" &&
  ((context.subcommand == "reset" && context.flags.contains("--hard")) ||
   (["clean", "checkout", "switch", "checkout-index"].contains(context.subcommand) && context.flags.containsAny(["--force", "-f"])) ||
   (context.subcommand == "switch" && context.flags.contains("--discard-changes")) ||
   (["checkout", "restore"].contains(context.subcommand) && context.args.containsAny([".", "./", "./.", "./*", "*", ":/", ":/*", "..", "../"]) &&
    (!context.flags.contains("--staged") || context.flags.contains("--worktree"))) ||
   (context.subcommands.containsAny(["worktree remove", "submodule deinit"]) && context.flags.containsAny(["--force", "-f"])) ||
   (context.subcommand == "read-tree" && context.flags.containsAll(["--reset", "-u"])) ||
   (context.subcommand == "stash" && context.args.containsAny(["clear", "drop"])) ||
   (context.subcommand == "branch" && (context.flags.contains("-D") || context.flags.containsAll(["--delete", "--force"]))) ||
   (context.subcommand == "reflog" && context.args.contains("expire")) ||
   ["filter-branch", "filter-repo"].contains(context.subcommand))
}
unless {
  context.flags.contains("--help") ||
  (["clean", "reflog", "filter-repo"].contains(context.subcommand) && context.flags.containsAny(["--dry-run", "--analyze"]))
}
// What `git stash`, `git worktree add`, `git submodule update` and `git gc` run by themselves.
unless {
  context.stage == "runtime" &&
  (context.command like "*git reset --hard *--no-recurse-submodules*" || context.command like "*git checkout -q -f *" ||
   context.command like "*git clean --force --quiet -d*" || context.command like "*git reflog expire --all")
};

@id("git-skip-hooks")
@reason("it skips the repository's hooks")
@advice("Fix what the hook reports.")
forbid (principal, action == Action::"exec", resource)
when {
  (context.program == "git" &&
   (context.flags.contains("--no-verify") || context.text like "* config *core.hookspath /dev/null *" ||
    (["commit", "push", "merge", "rebase", "am", "cherry-pick"].contains(context.subcommand) &&
     (context.text like "* -c core.hookspath=*" ||
      context.env_names.containsAny([
        "HUSKY", "HUSKY_SKIP_HOOKS", "SKIP", "LEFTHOOK", "LEFTHOOK_EXCLUDE", "OVERCOMMIT_DISABLE", "SKIP_SIMPLE_GIT_HOOKS"
      ]))))) ||
  (["pre-commit", "lefthook", "husky"].contains(context.program) && context.subcommand == "uninstall")
}
unless { ["commit", "push"].contains(context.subcommand) && context.flags.contains("--dry-run") }
// How a rebase or cherry-pick commits.
unless {
  context.stage == "runtime" &&
  (context.command like "*git commit -n *--no-gpg-sign*" || context.command like "*git commit -n *-S*")
};

@id("git-internals")
@reason("it deletes the repository or changes its hooks")
@advice("Leave .git to git.")
forbid (principal, action in [Action::"writeFile", Action::"deleteFile"], resource)
when { context.path like "*/.git/hooks/*" || (action == Action::"deleteFile" && context.path like "*/.git") }
// Git never runs the samples that `git init` writes. And clearing away a temporary clone, or a directory that holds one,
// removes .git last of all: `rm -r .git` itself is refused as it starts.
unless {
  context.stage == "runtime" &&
  (context.path like "*.sample" ||
   (context.path like "*/.git" &&
    (context.path like "/tmp/*" || (context.program_path == "" && ["git", "rm"].contains(context.program)))))
};
