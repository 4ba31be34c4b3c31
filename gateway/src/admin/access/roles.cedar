// The built-in roles. A person has one by being in the group of that name.

@id("admin")
permit (principal in Group::"admin", action, resource);

@id("auditor")
permit (
  principal in Group::"auditor",
  action in [Action::"readRegistry", Action::"readAudit", Action::"readPolicies"],
  resource
);

// An approver sees the requests that name one of their groups, and nothing else of what agents do.
@id("approver")
permit (
  principal in Group::"approver",
  action in [Action::"readRegistry", Action::"readPolicies", Action::"decideApprovals"],
  resource
);

@id("publisher")
permit (
  principal in Group::"publisher",
  action in [Action::"readPolicies", Action::"pushPolicies", Action::"rollBackPolicies"],
  resource
);

// A lead is in the group team-lead, and in the group of each team that they lead.
@id("team-lead-watches")
permit (
  principal in Group::"team-lead",
  action in [Action::"readRegistry", Action::"readAudit", Action::"suspendAgents", Action::"decideApprovals",
             Action::"acknowledgeAlerts"],
  resource is Agent
)
when { principal.teams.containsAny(resource.teams) };

// An agent that is in another team as well has that team's rights, which are not this lead's to hand out.
@id("team-lead-manages")
permit (principal in Group::"team-lead", action in [Action::"manageAgents", Action::"issueCredentials"], resource is Agent)
when { !resource.teams.isEmpty() && principal.teams.containsAll(resource.teams) };

@id("team-lead-reads-policies")
permit (principal in Group::"team-lead", action == Action::"readPolicies", resource);
