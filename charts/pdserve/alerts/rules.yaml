# Prometheus rules, usable as they are in `rule_files`. docs/guides/monitoring.md explains each.
# The operator's own `namespace` is not the deployment's, hence the label_replace on its conditions.
groups:
  - name: pdserve
    rules:
      - alert: PDServeRequestsFailing
        expr: |
          (sum by (namespace, deployment) (
            rate(pdserve_router_requests_total{route=~"/v1/(completions|chat/completions|responses|messages)", status=~"5..|429"}[5m]))
          - sum by (namespace, deployment) (
            rate(pdserve_router_tenant_limited_total[5m]) or 0 * rate(pdserve_router_requests_total[5m])))
          / sum by (namespace, deployment) (
            rate(pdserve_router_requests_total{route=~"/v1/(completions|chat/completions|responses|messages)"}[5m])) > 0.05
          unless on (namespace, deployment) label_replace(
            pdserve_operator_condition{reason="ScaledToZero"}, "namespace", "$1", "deployment_namespace", "(.*)")
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of completions end with a 5xx or 429, apart from tenants' own limits.
          description: "Clients of {{ $labels.namespace }}/{{ $labels.deployment }} are getting errors."

      - alert: PDServeAcceptanceLow
        expr: |
          1 + sum by (namespace, deployment, revision) (rate(pdserve_spec_accepted_tokens_total[15m]))
          / (sum by (namespace, deployment, revision) (rate(pdserve_spec_steps_total[15m])) > 1) < 1.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Acceptance length is below 1.2.
          description: >-
            The draft of {{ $labels.namespace }}/{{ $labels.deployment }}, revision {{ $labels.revision }},
            probably costs more than it saves.

      - alert: PDServeRetractionsHigh
        expr: |
          sum by (namespace, deployment) (rate(pdserve_retractions_total[5m]))
          / sum by (namespace, deployment) (rate(pdserve_time_to_first_token_seconds_count[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: There are over 5 retractions for each 100 requests.
          description: >-
            Decode of {{ $labels.namespace }}/{{ $labels.deployment }} runs out of cache pages,
            so streams stall and are prefilled again.

      - alert: PDServeQueueSlow
        expr: |
          histogram_quantile(0.9, sum by (namespace, deployment, component, le) (
            rate(pdserve_queue_time_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests wait over 5 s for pages.
          description: >-
            {{ $labels.namespace }}/{{ $labels.deployment }} needs more {{ $labels.component }} capacity.

      - alert: PDServeTransfersFailing
        expr: |
          sum by (namespace, deployment) (rate(pdserve_kv_transfer_failures_total{component="decode"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Handoffs from prefill to decode keep failing.
          description: "{{ $labels.namespace }}/{{ $labels.deployment }} has lost handoffs more than once."

      - alert: PDServeHandshakesRefused
        expr: |
          sum by (namespace, deployment) (
            rate(pdserve_handshakes_total{component="decode", result="refused"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A decode worker was sent to an incompatible prefill worker.
          description: >-
            The logs of the decode workers of {{ $labels.namespace }}/{{ $labels.deployment }} name the
            fields that differ.

      - alert: PDServeFailoversRepeating
        expr: |
          sum by (namespace, deployment, cause) (rate(pdserve_router_failovers_total{cause!="draining"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers keep failing in mid-request.
          description: >-
            The routers of {{ $labels.namespace }}/{{ $labels.deployment }} keep resuming requests after
            {{ $labels.cause }}.

      - alert: PDServeWorkersNotScraped
        expr: |
          max by (namespace, deployment) (up{job="pdserve", component!="router"}) == 0
          and max by (namespace, deployment) (pdserve_router_ready_workers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers serve, but Prometheus reaches none of them.
          description: >-
            Most panels and alerts are blind for {{ $labels.namespace }}/{{ $labels.deployment }}.
            Its NetworkPolicy probably does not admit Prometheus.

  - name: pdserve-operator
    rules:
      - alert: PDServeNotReady
        expr: |
          max by (namespace, deployment) (label_replace(
            pdserve_operator_condition{condition="Ready", reason!="ScaledToZero"},
            "namespace", "$1", "deployment_namespace", "(.*)")) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A deployment cannot answer requests.
          description: "See: kubectl describe pdd -n {{ $labels.namespace }} {{ $labels.deployment }}"

      - alert: PDServeDegraded
        expr: |
          max by (namespace, deployment) (label_replace(
            pdserve_operator_condition{condition="Degraded"}, "namespace", "$1", "deployment_namespace", "(.*)")) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A deployment cannot reach its spec.
          description: "See: kubectl describe pdd -n {{ $labels.namespace }} {{ $labels.deployment }}"

      - alert: PDServeReconcileFailing
        expr: sum by (namespace) (rate(pdserve_operator_reconciles_total{result="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile.
          description: "The log of the operator in {{ $labels.namespace }} has the cause."

      - alert: PDServeOperatorDown
        expr: absent(pdserve_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator is reconciling.
          description: Serving continues, but rollouts, scaling and status have stopped.
