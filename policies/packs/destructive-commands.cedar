// Commands that wreck the sandbox or a whole home directory. Deleting a project's own files stays allowed.

@id("delete-system")
@reason("it deletes the root or a system directory")
@advice("Delete only what you made, by its own path.")
forbid (principal, action == Action::"deleteFile", resource)
when {
  [
    "/", "/*", "/bin", "/bin/*", "/boot", "/boot/*", "/dev", "/dev/*", "/etc", "/etc/*", "/lib", "/lib/*", "/lib64",
    "/lib64/*", "/opt", "/sbin", "/sbin/*", "/usr", "/usr/*", "/usr/bin", "/usr/bin/*", "/usr/lib", "/usr/lib/*",
    "/usr/sbin", "/usr/sbin/*", "/var", "/var/*", "/etc/passwd", "/etc/group", "/var/lib", "/var/lib/*", "/var/lib/dpkg",
    "/var/lib/dpkg/*", "/usr/local", "/usr/local/*", "/usr/local/bin", "/usr/local/bin/*", "/usr/local/lib",
    "/usr/local/lib/*", "/usr/share", "/usr/share/*", "/usr/include", "/usr/lib64", "/usr/lib64/*", "/usr/libexec",
    "/proc", "/sys", "/run", "/srv"
  ].contains(context.path)
}
// The tools that manage accounts replace these two files with new ones.
unless {
  context.stage == "runtime" && context.program_path == "" && ["/etc/passwd", "/etc/group"].contains(context.path) &&
  [
    "useradd", "usermod", "userdel", "groupadd", "groupmod", "groupdel", "gpasswd", "passwd", "chpasswd", "chfn", "chsh",
    "adduser", "addgroup", "deluser", "delgroup", "systemd-sysusers"
  ].contains(context.program)
};

@id("delete-home")
@reason("it deletes a whole home directory")
@advice("Delete only what you made, by its own path.")
forbid (principal, action == Action::"deleteFile", resource)
when {
  ["/home", "/root", "/root/*"].contains(context.path) ||
  // /home/NAME and /home/NAME/*, and nothing deeper.
  (context.path like "/home/*" && !(context.path like "/home/*/*")) ||
  (context.path like "/home/*/\*" && !(context.path like "/home/*/*/*"))
};

@id("write-device")
@reason("it writes straight to a disk or to the kernel's memory")
@advice("Write to a regular file.")
forbid (principal, action in [Action::"writeFile", Action::"deleteFile"], resource)
when {
  context.path like "/dev/sd*" || context.path like "/dev/vd*" || context.path like "/dev/xvd*" ||
  context.path like "/dev/hd*" || context.path like "/dev/nvme*" || context.path like "/dev/mmcblk*" ||
  context.path like "/dev/mapper/*" || context.path like "/dev/disk/*" ||
  ["/dev/mem", "/dev/kmem", "/proc/sysrq-trigger"].contains(context.path)
};

@id("format-disk")
@reason("it formats or repartitions a disk")
@advice("Work with files and directories.")
forbid (principal, action == Action::"exec", resource)
when {
  (context.program like "mkfs*" ||
   ["mke2fs", "mkswap", "wipefs", "blkdiscard", "fdisk", "sfdisk", "cfdisk", "sgdisk", "gdisk", "parted"].contains(context.program)) &&
  // An image file is not a disk. With no argument, some of these take the first disk.
  (context.command like "*/dev/*" || context.cwd like "/dev*" || context.args.isEmpty() ||
   context.computed || context.command like "*\**" || context.command like "*?*" || context.command like "*[*")
}
unless {
  (context.flags.containsAny(["-l", "--list"]) && !(context.program like "mk*") && context.program != "blkdiscard") ||
  (context.program == "sfdisk" && context.flags.containsAny(["-d", "--dump", "-J", "--json"])) ||
  (context.program == "parted" && context.command like "* print" && !(context.command like "* mk*" || context.command like "* r*"))
};

@id("change-all-permissions")
@reason("it changes the owner or mode of a whole system directory")
@advice("Change only the files that need it.")
forbid (principal, action == Action::"exec", resource)
when {
  ["chmod", "chown", "chgrp"].contains(context.program) &&
  context.flags.contains("-R") &&
  context.args.containsAny([
    "/", "/*", "/bin", "/bin/", "/boot", "/boot/", "/etc", "/etc/", "/etc/*", "/lib", "/lib/", "/sbin", "/sbin/", "/usr", "/usr/",
    "/usr/*", "/usr/bin", "/usr/bin/", "/usr/lib", "/usr/lib/", "/var", "/var/", "/var/*", "/var/lib", "/var/lib/"
  ])
};

@id("stop-machine")
@reason("it stops the sandbox")
@advice("Pause or delete the sandbox through the provider's SDK.")
forbid (principal, action == Action::"exec", resource)
when {
  ["shutdown", "reboot", "halt", "poweroff", "killall5"].contains(context.program) ||
  (context.program == "systemctl" && ["reboot", "halt", "poweroff"].contains(context.subcommand)) ||
  (["init", "telinit"].contains(context.program) && context.args.containsAny(["0", "6"])) ||
  (context.program == "kill" && context.command like "kill * -1")
}
unless {
  context.program != "killall5" &&
  (context.flags.containsAny(["--help", "--version", "--show"]) || (context.program == "shutdown" && context.args == ["-c"]))
};
