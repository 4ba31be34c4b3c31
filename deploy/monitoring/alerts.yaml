# Prometheus alert rules. The scrape job must be named sandgate.
groups:
  - name: sandgate
    rules:
      - alert: SandgateDown
        expr: absent(up{job="sandgate"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway answers, so no agent can use a sandbox.

      - alert: SandgateCannotRecord
        expr: sandgate_audit_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot store audit records, and refuses every call. Check the database."

      - alert: SandgateRegistryStale
        expr: sandgate_registry_age_seconds > 10
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read the registry, and would miss a suspension. Check the database."

      - alert: SandgateCannotReload
        expr: sandgate_refresh_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reload {{ $labels.what }}, and uses the last good state. Its log has the cause."

      - alert: SandgateJobStalled
        expr: sandgate_job_overdue_seconds > 600
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has made no progress with {{ $labels.what }} for ten minutes. Its log has the cause."

      - alert: SandgateFirewallTooWide
        expr: max(sandgate_sandboxes_too_wide) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} sandboxes can reach more than policy grants, as their provider refused narrower rules."

      - alert: SandgateProviderFailing
        expr: >
          sum by (provider) (rate(sandgate_call_failures_total[5m]))
          / sum by (provider) (rate(sandgate_calls_total{decision="allow"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of allowed calls to {{ $labels.provider }} break off."

      - alert: SandgateSlowDecisions
        expr: histogram_quantile(0.99, sum by (le) (rate(sandgate_decision_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One call in a hundred waits over 250 ms for its decision and record.

      - alert: SandgateManyRefusals
        expr: >
          sum(rate(sandgate_calls_total{decision="deny"}[10m])) / sum(rate(sandgate_calls_total[10m])) > 0.25
          and sum(rate(sandgate_calls_total{decision="deny"}[10m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of calls are refused, by a bad policy or because of a stray agent. See `sandgate audit query`.

      - alert: SandgateBadCredentials
        expr: sum(rate(sandgate_unauthenticated_total[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than one request a second has no valid credential.

      - alert: SandgatePoolEmpty
        expr: max by (pool) (sandgate_pool_ready) == 0 and max by (pool) (sandgate_pool_size) > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: The pool {{ $labels.pool }} is empty, so creates wait for the provider.
