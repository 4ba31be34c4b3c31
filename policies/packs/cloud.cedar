// Asks a person in the group "operators" before a command destroys cloud resources or stored objects.

@id("cloud-delete")
@approval("operators")
@reason("it deletes a cloud resource")
@advice("Describe the resource first, and wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  (context.tool == "aws" && context.subcommand != "s3" &&
   (context.text like "* delete-*" || context.text like "* terminate-*" || context.text like "* deregister-*" ||
    context.text like "* batch-delete-*" || context.text like "* purge-*" ||
    context.args.containsAny(["schedule-key-deletion", "close-account"])) &&
   // There the word is a name, as in `describe-stacks --stack-name delete-me`.
   !(context.text like "* describe-* delete-*" || context.text like "* list-* delete-*" || context.text like "* get-* delete-*") &&
   !context.args.containsAny(["delete-message", "delete-tags", "delete-item"])) ||
  ([
     "gcloud", "az", "doctl", "hcloud", "oci", "ibmcloud", "linode-cli", "scw", "openstack", "eksctl", "kops", "wrangler", "sam",
     "fly", "flyctl", "heroku", "railway", "neonctl", "pscale", "turso", "supabase", "azd"
   ].contains(context.tool) &&
   context.args.containsAny([
     "delete", "destroy", "terminate", "purge", "delete-batch", "bulk-delete", "down", "apps:destroy", "addons:destroy", "pg:reset"
   ])) ||
  (context.tool == "vercel" && context.args.containsAny(["remove", "rm"]) && context.subcommand != "env") ||
  (context.tool == "firebase" && context.args.containsAny(["firestore:delete", "database:remove", "functions:delete"])) ||
  (context.tool == "netlify" && context.subcommand == "sites:delete") ||
  (context.tool == "gh" && context.subcommands.contains("repo delete")) ||
  (context.tool == "az" && context.args.contains("deployment") && context.text like "* --mode complete *" &&
   !context.args.contains("what-if")) ||
  (context.tool == "aws-nuke" && context.flags.contains("--no-dry-run")) ||
  (context.tool == "cloud-nuke" && ["aws", "gcp"].contains(context.subcommand)) ||
  (context.tool == "bq" && context.args.contains("rm"))
}
unless {
  context.flags.containsAny(["--help", "--dry-run", "--generate-cli-skeleton"]) ||
  context.subcommand == "help" || (context.tool == "aws" && context.text like "* help ") ||
  (context.tool == "az" && context.flags.contains("-h")) ||
  // These change only the tool's own settings, or only read.
  (["gcloud", "fly", "flyctl", "heroku"].contains(context.tool) && ["config", "logs"].contains(context.subcommand))
};

@id("object-store-delete")
@approval("operators")
@reason("it deletes a bucket, or many objects at once")
@advice("Delete single objects by name, or wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  (["aws", "gsutil", "gcloud", "s3cmd", "s5cmd", "mc", "azcopy"].contains(context.tool) &&
   (context.args.contains("rb") ||
    (context.args.containsAny(["rm", "del", "remove"]) &&
     (context.flags.containsAny(["-r", "-R", "--recursive"]) || context.text like "*\**")) ||
    (context.subcommands.contains("s3 mv") && context.flags.contains("--recursive") && context.text like "* mv s3://*") ||
    (context.args.containsAny(["sync", "rsync", "mirror"]) &&
     context.flags.containsAny([
       "-d", "--delete", "--delete-removed", "--remove", "--delete-unmatched-destination-objects", "--delete-destination"
     ])))) ||
  (context.tool == "rclone" && context.args.containsAny(["purge", "delete", "sync", "cleanup"])) ||
  (["restic", "borg"].contains(context.tool) && context.args.containsAny(["forget", "prune", "delete"]))
}
unless { context.flags.containsAny(["--help", "--dry-run", "--dryrun", "-n"]) };

@id("infrastructure-destroy")
@approval("operators")
@reason("it destroys infrastructure or its state, or changes it with no review")
@advice("Show the plan, and wait for the approval.")
forbid (principal, action == Action::"exec", resource)
when {
  (["terraform", "tofu", "terragrunt"].contains(context.tool) &&
   (context.args.containsAny(["destroy", "destroy-all", "taint", "force-unlock"]) ||
    (context.args.contains("apply") && context.flags.containsAny(["-destroy", "--destroy", "-auto-approve", "--auto-approve"])) ||
    context.subcommands.containsAny(["state rm", "state push", "workspace delete"]))) ||
  (context.tool == "pulumi" &&
   (context.subcommands.containsAny(["destroy", "down", "stack rm", "state delete"]) ||
    (context.subcommand == "up" && context.flags.containsAny(["-y", "--yes", "--skip-preview"])))) ||
  (["cdk", "aws-cdk", "cdktf", "vagrant"].contains(context.tool) && context.args.contains("destroy")) ||
  (["serverless", "sls", "sst"].contains(context.tool) && context.args.contains("remove"))
}
unless {
  context.flags.containsAny(["--help", "-help", "-dry-run", "--preview-only"]) ||
  context.subcommands.containsAny(["plan", "workspace select", "workspace new"])
};
