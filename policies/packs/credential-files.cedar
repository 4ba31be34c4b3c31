// The files where common tools keep keys, tokens and passwords.

@id("credential-files")
@reason("that file holds credentials")
@advice("Do the task without the credential, or ask for it to be injected at the egress proxy.")
forbid (principal, action in [Action::"readFile", Action::"writeFile", Action::"deleteFile"], resource)
when {
  context.path like "*/.ssh/*" || context.path like "*/.gnupg/*" || context.path like "*/.aws/*" ||
  context.path like "*/.azure/*" || context.path like "*/.config/gcloud/*" || context.path like "*/.config/gh/*" ||
  context.path like "*/.kube/*" || context.path like "*/.docker/config.json" ||
  context.path like "*/.netrc" || context.path like "*/.git-credentials" || context.path like "*/.pgpass" ||
  context.path like "*/.pypirc" || context.path like "*/.vault-token" || context.path like "*/.cargo/credentials*" ||
  context.path like "*/.terraform.d/credentials*" ||
  // A project's own .npmrc holds settings; the one in a home directory holds tokens.
  (context.path like "/home/*/.npmrc" && !(context.path like "/home/*/*/.npmrc")) ||
  context.path like "/run/secrets/*" || context.path like "/var/run/secrets/*" ||
  context.path like "/etc/ssh/ssh_host_*_key" || context.path like "/proc/*/environ" ||
  ["/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/root/.npmrc"].contains(context.path)
}
unless { context.path like "*/.ssh/known_hosts" || (context.path like "*/.ssh/*.pub" && !context.computed) }
// A shell's own environment is what `env` prints.
unless { context.path == "/proc/${$}/environ" && context.computed }
// Under the guard, each tool may read its own files, and a process its own environment or its shell's.
unless {
  context.stage == "runtime" && action == Action::"readFile" &&
  (context.path == "/proc/self/environ" ||
   (context.program_path == "" &&
    ((["ssh", "scp", "sftp", "ssh-add", "ssh-keygen", "sshd"].contains(context.program) && context.path like "*/.ssh/*") ||
     (["sshd", "ssh-keygen"].contains(context.program) && context.path like "/etc/ssh/*") ||
     (context.program == "aws" && context.path like "*/.aws/*") ||
     (context.program == "gh" && context.path like "*/.config/gh/*") ||
     (["kubectl", "helm"].contains(context.program) && context.path like "*/.kube/*") ||
     (context.program == "docker" && context.path like "*/.docker/config.json") ||
     (["psql", "pg_dump", "pg_restore"].contains(context.program) && context.path like "*/.pgpass"))) ||
   ((context.program_path == "" || context.program_path like "/usr/*/git-core/*") &&
    (context.program == "git" || context.program like "git-remote-http*" || context.program == "git-credential-store") &&
    (context.path like "*/.git-credentials" || context.path like "*/.netrc")) ||
   // These are often installed in a home directory, by venv, nvm or rustup.
   ((context.program_path == "" || context.program_path like "*/bin/*" || context.program_path like "module:*") &&
    (((context.program == "pip" || context.program like "pip3*" || context.program == "uv") && context.path like "*/.netrc") ||
     (context.program == "twine" && (context.path like "*/.pypirc" || context.path like "*/.netrc")) ||
     (["npm", "npx", "npm-cli.js", "npx-cli.js", "pnpm", "yarn"].contains(context.program) && context.path like "*/.npmrc") ||
     (context.program == "cargo" && context.path like "*/.cargo/credentials*"))))
}
// These cannot work without writing too: gpg locks its keyring, ssh replaces known_hosts, and the rest manage accounts.
unless {
  context.stage == "runtime" &&
  (context.program_path == "" || context.program_path like "/usr/lib/gnupg/*" || context.program_path like "/usr/libexec/*") &&
  ((["gpg", "gpg2", "gpg-agent", "gpgconf", "gpgsm", "dirmngr", "keyboxd"].contains(context.program) &&
    context.path like "*/.gnupg/*") ||
   (["ssh", "ssh-keygen"].contains(context.program) && context.path like "*/.ssh/known_hosts.*") ||
   ([
      "sudo", "su", "runuser", "login", "sshd", "unix_chkpwd", "passwd", "chpasswd", "chage", "chfn", "chsh", "gpasswd",
      "newgrp", "sg", "useradd", "usermod", "userdel", "groupadd", "groupmod", "groupdel", "adduser", "addgroup", "deluser",
      "delgroup", "pwconv", "grpconv", "systemd-sysusers"
    ].contains(context.program) &&
    ["/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-"].contains(context.path)))
};
