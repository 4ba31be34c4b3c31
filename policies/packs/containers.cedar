// Asks a person in the group "operators" before a command destroys workloads or their volumes.

@id("kubernetes-destroy")
@approval("operators")
@reason("it deletes or takes down what runs in a cluster")
@advice("Try it with --dry-run=server, and wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  (["kubectl", "oc"].contains(context.tool) &&
   ((context.subcommand == "delete" &&
     // A pod that is deleted by name comes back.
     (!context.subcommands.containsAny(["delete pod", "delete pods", "delete po"]) ||
      context.flags.containsAny(["--all", "-A", "--all-namespaces", "-l", "--selector", "--field-selector", "--force"]))) ||
    ["drain", "cordon", "delete-project"].contains(context.subcommand) ||
    (context.subcommand == "taint" && context.text like "*:noexecute *") ||
    (context.subcommand == "scale" && (context.text like "* --replicas=0 *" || context.text like "* --replicas 0 *")) ||
    (["apply", "replace"].contains(context.subcommand) && context.flags.containsAny(["--force", "--prune"])))) ||
  (context.tool == "helm" &&
   (["uninstall", "delete", "del", "un", "rollback"].contains(context.subcommand) ||
    (context.subcommand == "upgrade" && context.flags.containsAny(["--force", "--reset-values"])))) ||
  (["kind", "k3d", "minikube", "argocd", "flux", "velero", "skaffold", "istioctl", "kapp"].contains(context.tool) &&
   context.args.containsAny(["delete", "uninstall"])) ||
  (context.tool == "nomad" && context.subcommands.containsAny(["stop", "job stop", "volume delete"])) ||
  (context.tool == "helmfile" && context.args.containsAny(["destroy", "delete"])) ||
  (context.tool == "kubeadm" && context.subcommand == "reset")
}
unless {
  context.flags.containsAny(["--help", "-h"]) ||
  (context.flags.contains("--dry-run") && !context.args.containsAny(["--dry-run=none", "--dry-run=false"]))
};

@id("container-destroy")
@approval("operators")
@reason("it deletes volumes, or containers or images that may be in use")
@advice("Stop and remove your own containers by name, without --force, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  ["docker", "podman", "nerdctl", "crictl", "docker-compose", "podman-compose"].contains(context.tool) &&
  (context.subcommands.containsAny([
     "system prune", "system reset", "volume prune", "volume rm", "volume remove", "container prune", "image prune",
     "network prune", "stack rm", "stack down", "service rm", "swarm leave"
   ]) ||
   (context.subcommands.containsAny(["rm", "rmi", "container rm", "image rm", "compose rm"]) &&
    context.flags.containsAny(["-f", "--force", "-v", "--volumes", "-a", "--all"])) ||
   (context.subcommands.containsAny(["down", "compose down"]) && context.flags.containsAny(["-v", "--volumes", "--rmi"])) ||
   // As in `docker stop $(docker ps -q)`.
   (context.subcommands.containsAny(["rm", "rmi", "stop", "kill", "container rm", "container stop", "container kill", "image rm"]) &&
    context.fed_by.contains(context.program)))
}
unless { context.flags.containsAny(["--help", "--dry-run"]) };
