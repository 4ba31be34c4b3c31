openapi: 3.1.0
info:
  title: Sandgate admin API
  version: "1"
  description: >
    Each operation's x-action is the Cedar action that a person's role must permit. A role that permits it for only some
    agents gets only what is about those. A list answers with a page:
    pass its `next` as `after` to get the following one. An id in a path is percent-encoded.
security:
  - bearer: []
  - certificate: []
paths:
  /v1/me:
    get:
      summary: Who is signed in, and what they may do
      responses:
        "200": { description: The person, content: { application/json: { schema: { $ref: "#/components/schemas/Me" } } } }
        default: &problem { $ref: "#/components/responses/Problem" }
  /v1/agents:
    get:
      summary: List agents, in order of id
      x-action: readRegistry
      parameters:
        - { name: status, in: query, schema: { $ref: "#/components/schemas/Status" } }
        - { name: group, in: query, schema: { type: string } }
        - &may { name: may, in: query, description: Add to each item what this person may do to it, schema: { type: boolean } }
        - &after { $ref: "#/components/parameters/after" }
        - &limit { $ref: "#/components/parameters/limit" }
      responses:
        "200": { description: A page, content: { application/json: { schema: { $ref: "#/components/schemas/Agents" } } } }
        default: *problem
  /v1/agents/{id}:
    parameters: &id [{ $ref: "#/components/parameters/id" }]
    get:
      summary: Show an agent or fleet
      x-action: readRegistry
      responses: &agent
        "200": { description: The entry, content: { application/json: { schema: { $ref: "#/components/schemas/Agent" } } } }
        default: *problem
    put:
      summary: Register an agent or fleet, or replace its profile. It never lifts a suspension
      x-action: manageAgents
      requestBody: { required: true, content: { application/json: { schema: { $ref: "#/components/schemas/Profile" } } } }
      responses: *agent
  /v1/agents/{id}/checks:
    parameters: *id
    post:
      summary: Answer as registering this profile would, and change nothing
      x-action: manageAgents
      requestBody: { required: true, content: { application/json: { schema: { $ref: "#/components/schemas/Profile" } } } }
      responses:
        "200":
          description: It would be accepted
          content: { application/json: { schema: { type: object, properties: { warnings: { type: array, items: { type: string } } } } } }
        default: *problem
  /v1/agents/{id}/rights:
    parameters: *id
    get:
      summary: An agent's entry, or its fleet's, and what today's policies let it do. The rights need readPolicies too
      x-action: readRegistry
      responses:
        "200":
          description: Its entry, what this person may do to it, and its rights
          content:
            application/json:
              schema:
                type: object
                required: [entry, may, rights]
                properties:
                  entry: { $ref: "#/components/schemas/Agent" }
                  may: { type: array, items: { type: string } }
                  rights: { type: [object, "null"], required: [actions, with_approval, permits, hosts, exceptions, observed] }
        default: *problem
  /v1/agents/{id}/suspend:
    parameters: *id
    post:
      summary: Refuse an agent's calls and cut its streams, on every replica
      x-action: suspendAgents
      requestBody: &change
        required: true
        content:
          application/json:
            schema:
              type: object
              properties: { kill_sandboxes: { type: boolean }, quarantine: { type: boolean }, reason: &optional { type: [string, "null"] } }
      responses: *agent
  /v1/agents/{id}/resume:
    parameters: *id
    post: { summary: Lift a suspension, x-action: manageAgents, requestBody: *change, responses: *agent }
  /v1/agents/{id}/retire:
    parameters: *id
    post: { summary: Refuse an agent for good and end its sandboxes, x-action: manageAgents, requestBody: *change, responses: *agent }
  /v1/agents/{id}/tokens:
    parameters: *id
    post:
      summary: Issue a JWT-SVID from the built-in CA. With a person, it needs actForPerson too
      x-action: issueCredentials
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [ttl_seconds]
              properties: { ttl_seconds: &count { type: integer, minimum: 0 }, person: *optional, certificate_thumbprint: *optional }
      responses:
        "200":
          description: The token
          content: { application/json: { schema: { type: object, required: [token], properties: { token: &text { type: string } } } } }
        default: *problem
  /v1/agents/{id}/certificates:
    parameters: *id
    post:
      summary: Issue an X.509-SVID from the built-in CA, for a signing request or with a new key
      x-action: issueCredentials
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [ttl_seconds]
              properties: { ttl_seconds: *count, csr: *optional, hosts: &texts { type: array, items: *text } }
      responses:
        "200":
          description: PEM
          content:
            application/json:
              schema: { type: object, required: [certificate, bundle], properties: { certificate: *text, key: *optional, bundle: *text } }
        default: *problem
  /v1/sandboxes:
    get:
      summary: List live sandboxes
      x-action: readRegistry
      parameters: [{ name: agent, in: query, schema: *text }, *after, *limit]
      responses:
        "200": { description: A page, content: { application/json: { schema: { $ref: "#/components/schemas/Sandboxes" } } } }
        default: *problem
  /v1/sandboxes/{id}:
    parameters: &of_sandbox
      - { name: id, in: path, required: true, schema: *text }
      - { name: provider, in: query, description: Its account if two have this id, schema: *text }
    get:
      summary: Show a sandbox, even if it has ended
      x-action: readRegistry
      parameters: [*may]
      responses: &sandbox
        "200": { description: The sandbox, content: { application/json: { schema: { $ref: "#/components/schemas/Sandbox" } } } }
        default: *problem
  /v1/sandboxes/{id}/quarantine:
    parameters: *of_sandbox
    post:
      summary: Close its network, stop its processes and keep its files. Waits up to 10 s for the provider
      x-action: suspendAgents
      requestBody: &reason
        required: true
        content: { application/json: { schema: { type: object, properties: { reason: *optional } } } }
      responses: *sandbox
  /v1/sandboxes/{id}/snapshot:
    parameters: *of_sandbox
    post: { summary: Take a snapshot and add it to the sandbox's list, x-action: suspendAgents, requestBody: *reason, responses: *sandbox }
  /v1/sandboxes/{id}/kill:
    parameters: *of_sandbox
    post: { summary: End a sandbox. Waits up to 10 s for the provider, x-action: suspendAgents, requestBody: *reason, responses: *sandbox }
  /v1/sandboxes/{id}/release:
    parameters: *of_sandbox
    post: { summary: Lift a quarantine, x-action: manageAgents, requestBody: *reason, responses: *sandbox }
  /v1/sandboxes/{id}/restore:
    parameters: *of_sandbox
    post:
      summary: Make a new sandbox for the same agent from a snapshot, and answer with that
      x-action: manageAgents
      requestBody:
        required: true
        content:
          application/json:
            schema: { type: object, properties: { reason: *optional, snapshot: *optional, ttl_seconds: *count } }
      responses: *sandbox
  /v1/alerts:
    get:
      summary: List alerts, newest first
      x-action: readAudit
      parameters:
        - { name: status, in: query, schema: &alert_status { enum: [open, acknowledged] } }
        - { name: severity, in: query, description: The least, schema: &severity { enum: [low, medium, high, critical] } }
        - { name: agent, in: query, schema: *text }
        - *may
        - *after
        - *limit
      responses:
        "200": { description: A page, content: { application/json: { schema: { $ref: "#/components/schemas/Alerts" } } } }
        default: *problem
  /v1/alerts/{id}/acknowledge:
    parameters: [{ name: id, in: path, required: true, schema: { type: string, format: uuid } }]
    post:
      summary: Say that somebody has seen to an alert
      x-action: acknowledgeAlerts
      requestBody:
        required: true
        content: { application/json: { schema: { type: object, properties: { comment: *optional } } } }
      responses:
        "200": { description: The alert, content: { application/json: { schema: { $ref: "#/components/schemas/Alert" } } } }
        default: *problem
  /v1/ca/bundle:
    get:
      summary: The built-in CA's keys, in the SPIFFE bundle format
      x-action: readRegistry
      responses: &bundle
        "200": { description: The bundle, content: { application/json: { schema: { type: object, required: [keys] } } } }
        default: *problem
  /v1/ca/rotations:
    post:
      summary: Give the built-in CA new keys
      x-action: issueCredentials
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [notice_seconds, overlap_seconds]
              properties: { notice_seconds: *count, overlap_seconds: *count }
      responses: *bundle
  /v1/audit/calls:
    get:
      summary: List calls, newest first, each with its outcome. Activity records are listed only by id, parent or action
      x-action: readAudit
      parameters:
        - &f_id { name: id, in: query, schema: &uuid { type: string, format: uuid } }
        - &f_parent { name: parent, in: query, description: The call that they are part of, schema: *uuid }
        - &f_agent { name: agent, in: query, schema: *text }
        - &f_group { name: group, in: query, schema: *text }
        - &f_person { name: person, in: query, schema: *text }
        - &f_provider { name: provider, in: query, schema: *text }
        - &f_sandbox { name: sandbox, in: query, schema: *text }
        - &f_action { name: action, in: query, schema: *text }
        - &f_decision { name: decision, in: query, schema: &decision { enum: [allow, deny, ask] } }
        - &f_rule { name: rule, in: query, schema: *text }
        - &f_host { name: host, in: query, schema: *text }
        - &f_text { name: text, in: query, schema: *text }
        - &f_search { name: search, in: query, description: "An audit id, a sandbox's id or an agent's, or else text", schema: *text }
        - &f_agents { name: agents_only, in: query, description: Leave out the gateway's administration, schema: { type: boolean } }
        - &f_polls { name: no_polls, in: query, description: Leave out allowed inspect calls, schema: { type: boolean } }
        - &f_would { name: would_refuse, in: query, description: Only calls with a refusal that was not enforced, schema: { type: boolean } }
        - &f_since { name: since, in: query, schema: &time { type: string, format: date-time } }
        - &f_until { name: until, in: query, schema: *time }
        - { name: oldest_first, in: query, schema: &flag { type: boolean } }
        - *after
        - *limit
      responses:
        "200": { description: A page, content: { application/json: { schema: { $ref: "#/components/schemas/Calls" } } } }
        default: *problem
  /v1/audit/calls/{id}/draft:
    get:
      summary: The narrowest edits that would allow a refused call, with near misses and a replay. Needs readPolicies too
      x-action: readAudit
      parameters: &by_uuid [{ name: id, in: path, required: true, schema: *uuid }]
      responses:
        "200":
          description: The draft
          content: { application/json: { schema: { type: object, required: [edits, near_misses, replay] } } }
        default: *problem
  /v1/audit/calls/{id}/processes:
    parameters: *by_uuid
    get:
      summary: The programs that the guard saw an exec start, each followed by its children
      x-action: readAudit
      parameters: [*after, *limit]
      responses: &lines
        "200": { description: A page, content: { application/json: { schema: { $ref: "#/components/schemas/Lines" } } } }
        default: *problem
  /v1/audit/calls/{id}/files:
    parameters: *by_uuid
    get:
      summary: The files that the guard saw an exec write or delete
      x-action: readAudit
      parameters: [*after, *limit]
      responses: *lines
  /v1/audit/calls/{id}/cast:
    parameters: *by_uuid
    get:
      summary: A command's captured output, as an asciicast
      x-action: readAudit
      responses:
        "200": { description: The recording, content: { application/x-asciicast: { schema: *text } } }
        default: *problem
  /v1/audit/exports/{format}:
    parameters: &filters
      [*f_id, *f_agent, *f_group, *f_person, *f_provider, *f_sandbox, *f_action, *f_decision, *f_rule, *f_host, *f_text,
       *f_since, *f_until, *f_parent, *f_would, *f_search, *f_agents, *f_polls]
    get:
      summary: Stream every call that matches, oldest first. A proof is of the whole log
      x-action: readAudit
      parameters: [{ name: format, in: path, required: true, schema: { enum: [jsonl, csv, ocsf, proof] } }]
      responses:
        "200": { description: The export, content: { application/x-ndjson: {}, text/csv: {} } }
        default: *problem
  /v1/audit/reports/{report}:
    parameters: *filters
    get:
      summary: A report. The access review and the evidence pack need readRegistry and readPolicies too
      x-action: readAudit
      parameters:
        - { name: utc_offset, in: query, description: "Minutes ahead of UTC, for the chart's days", schema: { type: integer } }
        - name: report
          in: path
          required: true
          schema:
            type: string
            pattern: ^(activity|refusals|would-refuse|destinations|overview|timeline|access|people|usage|evidence)(\.(json|csv|html))?$
      responses:
        "200":
          description: The report
          content: { application/json: { schema: { type: object, required: [name, tables] } }, text/csv: {}, text/html: {} }
        default: *problem
  /v1/audit/keys:
    get:
      summary: The public keys that verify the log, the one in use first
      x-action: readAudit
      responses:
        "200":
          description: Ed25519 keys in hex
          content: { application/json: { schema: { type: object, required: [keys], properties: { keys: *texts } } } }
        default: *problem
  /v1/audit/verification:
    get:
      summary: Check every chain
      x-action: readAudit
      parameters: &subject
        - { name: archive, in: query, description: "Check the archive, and not the database", schema: { type: boolean } }
        - { name: since, in: query, description: The archive's first month to check, schema: { type: string, format: date-time } }
        - { name: until, in: query, schema: { type: string, format: date-time } }
      responses: &verification
        "200":
          description: What was found. The log is whole if there are no breaks
          content:
            application/json:
              schema:
                type: object
                required: [chains, records, checkpoints, outside, unsigned, breaks]
                properties:
                  chains: *count
                  records: *count
                  checkpoints: *count
                  outside: *count
                  unsigned: *count
                  kept_from: *optional
                  breaks: &objects { type: array, items: { type: object } }
                  erased: *objects
                  restores: *objects
                  lost: *count
                  period: { type: object, properties: { first: *optional, last: *optional } }
        default: *problem
    post:
      summary: Check every chain, and against checkpoints that were kept elsewhere
      x-action: readAudit
      parameters: *subject
      requestBody:
        content: { application/json: { schema: { type: object, required: [checkpoints], properties: { checkpoints: *objects } } } }
      responses: *verification
  /v1/policies:
    get:
      summary: The policies in force
      x-action: readPolicies
      responses: &policies
        "200":
          description: Their version, and each file's name and text
          content:
            application/json: { schema: { type: object, required: [version, files], properties: { version: *text, files: *objects } } }
        default: *problem
  /v1/policies/versions/{version}:
    get:
      summary: A version that a gateway on this store has loaded
      x-action: readPolicies
      parameters: [{ name: version, in: path, required: true, schema: *text }]
      responses: *policies
  /v1/policies/status:
    get:
      summary: The release in force, and the version that each running replica has
      x-action: readPolicies
      responses:
        "200":
          description: They are in step if all have the same, and none has refused something newer
          content:
            application/json:
              schema:
                type: object
                required: [release, in_step, replicas]
                properties:
                  release: { oneOf: [&release { $ref: "#/components/schemas/Release" }, { type: "null" }] }
                  in_step: *flag
                  replicas: { type: array, items: { $ref: "#/components/schemas/Replica" } }
        default: *problem
  /v1/policies/releases:
    get:
      summary: List pushes and rollbacks, newest first
      x-action: readPolicies
      parameters: [*after, *limit]
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema: { type: object, required: [items, next], properties: { items: { type: array, items: *release }, next: *optional } }
        default: *problem
    post:
      summary: Put a signed bundle in force on every replica. The request can have up to 64 MiB
      x-action: pushPolicies
      requestBody:
        required: true
        content: { application/json: { schema: { type: object, required: [bundle], properties: { bundle: *text, reason: *optional } } } }
      responses: &released
        "200":
          description: The new release
          content:
            application/json: { schema: { type: object, required: [release], properties: { release: *release, warnings: *texts } } }
        default: *problem
  /v1/policies/rollbacks:
    post:
      summary: Put an earlier release in force again, by default the one before
      x-action: rollBackPolicies
      requestBody:
        required: true
        content: { application/json: { schema: { type: object, properties: { to: &number { type: [integer, "null"] }, reason: *optional } } } }
      responses: *released
  /v1/policies/checks:
    post:
      summary: Decide a shell line as the gateway would, perhaps with more rules. Nothing runs
      x-action: readPolicies
      requestBody:
        content:
          application/json:
            schema:
              type: object
              required: [exec]
              properties:
                { exec: *text, agent: *text, person: *text, auth: { enum: [jwt, x509, stand-in] }, sandbox: *text, template: *text,
                  cwd: *text, user: *text, rules: *text, guarded: *flag }
      responses:
        "200":
          description: The decision
          content: { application/json: { schema: { type: object, required: [decision, policies, requests, notes] } } }
        default: *problem
  /v1/approvals:
    get:
      summary: List approval requests, newest first. With decideApprovals alone, those that the person could answer
      x-action: readAudit
      parameters:
        - { name: status, in: query, schema: &answered { enum: [pending, approved, rejected, used, expired] } }
        - *may
        - *after
        - *limit
      responses:
        "200":
          description: A page
          content:
            application/json:
              schema:
                type: object
                required: [items, next]
                properties: { items: { type: array, items: { $ref: "#/components/schemas/Approval" } }, next: *optional }
        default: *problem
  /v1/approvals/{id}/approve:
    post:
      summary: Approve a request once, or for some seconds
      x-action: decideApprovals
      parameters: *by_uuid
      requestBody:
        content: { application/json: { schema: { type: object, properties: { seconds: *count, widen: *flag, comment: *text } } } }
      responses: &approval
        "200": { description: The request, content: { application/json: { schema: { $ref: "#/components/schemas/Approval" } } } }
        default: *problem
  /v1/approvals/{id}/reject:
    post:
      summary: Reject a request, or withdraw an approval
      x-action: decideApprovals
      parameters: *by_uuid
      requestBody:
        content: { application/json: { schema: { type: object, properties: { comment: *text } } } }
      responses: *approval
components:
  securitySchemes:
    bearer: { type: http, scheme: bearer, description: A token from the config or an OIDC ID token }
    certificate: { type: mutualTLS }
  parameters:
    id: { name: id, in: path, required: true, description: A SPIFFE ID or a pattern that ends in /*, schema: *text }
    after: { name: after, in: query, schema: *text }
    limit: { name: limit, in: query, schema: { type: integer, minimum: 1, maximum: 1000, default: 100 } }
  responses:
    Problem:
      description: RFC 9457 problem details
      content:
        application/problem+json:
          schema: { type: object, required: [title, status, detail], properties: { title: *text, status: *count, detail: *text } }
  schemas:
    Me:
      type: object
      required: [name, groups, actions]
      properties: { name: *text, groups: *texts, teams: *texts, actions: *texts, everywhere: *texts }
    Release:
      type: object
      required: [number, version, serial, person, time]
      properties:
        { number: *count, version: *text, serial: *count, previous: *number, restores: *number, person: *text, reason: *optional, time: *time }
    Replica:
      type: object
      required: [id, name, version, release, problem, seen]
      properties: { id: *text, name: *text, version: *text, release: *number, problem: *optional, seen: *time }
    Status: { enum: [pending, active, suspended, retired] }
    Profile:
      type: object
      properties:
        owner: *text
        purpose: *text
        version: *text
        groups: *texts
        risk: { enum: [low, medium, high] }
        tags: &labels { type: object, additionalProperties: *text }
        expires: &optional_time { type: [string, "null"], format: date-time }
        templates: *texts
        tools: *texts
        mcp_servers: { type: array, items: { type: object, required: [name, url], properties: { name: *text, url: *text } } }
        refusals: { enum: [error, result, null] }
    Agent:
      allOf: [{ $ref: "#/components/schemas/Profile" }]
      required: [id, status]
      properties:
        { id: *text, status: { $ref: "#/components/schemas/Status" }, last_seen: *optional_time, suspended_with: *text, expired: *flag }
    Sandbox:
      type: object
      required: [id, provider, owner, template, created]
      properties:
        id: *text
        provider: *text
        owner: *text
        template: *text
        tags: *labels
        created: *time
        ended: { type: boolean }
        state: { enum: [running, pooled, paused, expired, quarantined, ended] }
        too_wide: *optional
        snapshots: { type: array, items: { type: object, required: [id, time], properties: { id: *text, time: *time, rule: *text } } }
        quarantine:
          type: object
          required: [by, time, network, processes, files]
          properties:
            by: *text
            reason: *optional
            time: *time
            network: &step
              { type: object, required: [state], properties: { state: { enum: [pending, done, failed, unsupported] }, detail: *optional } }
            processes: *step
            files: *step
    Alert:
      type: object
      required: [id, status, severity, rule, count, time, last_seen, agent, action, summary, record]
      properties:
        id: *text
        status: *alert_status
        severity: *severity
        rule: *text
        count: *count
        time: *time
        last_seen: *time
        agent: *text
        provider: *text
        sandbox: *optional
        action: *text
        decision: *decision
        summary: *text
        record: *text
        last_record: *text
        last_sandbox: *optional
        acknowledged: { type: [object, "null"], properties: { by: *text, time: *time, comment: *optional } }
    Alerts:
      type: object
      required: [items, next]
      properties: { items: { type: array, items: { $ref: "#/components/schemas/Alert" } }, next: *optional }
    Call:
      type: object
      required: [id, time, agent, provider, sandbox, action, summary, decision, policies, policy_version, outcome]
      properties:
        id: *text
        time: *time
        agent: *text
        person: *text
        provider: *text
        sandbox: *optional
        action: *text
        summary: *text
        decision: *decision
        policies: *texts
        policy_version: *text
        would_be: { type: object, required: [decision, policies], properties: { decision: *decision, policies: *texts } }
        state: { enum: [refused, running, detached, ended, unknown] }
        outcome: { type: [object, "null"] }
        parent: *uuid
        guard: { enum: [enforce, observe, unguarded] }
        activity: { type: object, required: [events, dropped], properties: { events: { type: array }, dropped: *count } }
    Lines:
      type: object
      required: [summary, total, items, next]
      properties:
        summary: *text
        total: *count
        next: *optional
        items:
          type: array
          items:
            type: object
            required: [kind, depth, text]
            properties: { kind: { enum: [started, closed, written, deleted] }, depth: *count, text: *text, pid: { type: integer }, by: *text, sha256: *text }
    Approval:
      type: object
      required: [id, status, agent, action, summary, policies, approvers, expires]
      properties:
        id: *text
        status: *answered
        agent: *text
        person: *optional
        sandbox: *optional
        action: *text
        summary: *text
        policies: *texts
        approvers: *texts
        similar: *texts
        answered_by: *texts
        history:
          type: array
          items:
            type: object
            required: [answer, person, time]
            properties: { answer: { enum: [approved, rejected, withdrawn] }, person: *text, time: *time, comment: *optional }
        expires: *time
    Agents:
      type: object
      required: [items, next]
      properties: { items: { type: array, items: { $ref: "#/components/schemas/Agent" } }, next: *optional }
    Sandboxes:
      type: object
      required: [items, next]
      properties: { items: { type: array, items: { $ref: "#/components/schemas/Sandbox" } }, next: *optional }
    Calls:
      type: object
      required: [items, next]
      properties: { items: { type: array, items: { $ref: "#/components/schemas/Call" } }, next: *optional }
