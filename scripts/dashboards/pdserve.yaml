# Prefill and decode both count transfers and requests, so no query may add the two components.
# Dividing by `(x > 0)` leaves a gap where there was no traffic, in place of NaN.
title: pdserve
macros:
  deployment: namespace="$namespace", deployment="$deployment"
  routers: namespace="$namespace", deployment="$deployment", component="router"
  workers: namespace="$namespace", deployment="$deployment", revision=~"$revision", pod=~"$pod"
  rate: $__rate_interval
  completions: route=~"/v1/(completions|chat/completions|responses|messages)"

variables:
  - name: namespace
    query: label_values(up{job="pdserve"}, namespace)
  - name: deployment
    query: label_values(up{job="pdserve", namespace="$namespace"}, deployment)
  - name: revision
    query: label_values(up{job="pdserve", <deployment>}, revision)
    many: true
  - name: pod
    query: label_values(up{job="pdserve", <deployment>, component!="router", revision=~"$revision"}, pod)
    many: true

rows:
  Speculation and retractions:
    - title: Acceptance length
      kind: stat
      about: Tokens for each verify step, over the time range. 1 means that no drafted token was kept.
      unit: none
      decimals: 2
      noValue: no verify steps
      queries:
        tokens: >-
          1 + sum(increase(pdserve_spec_accepted_tokens_total{<workers>}[$__range]))
          / (sum(increase(pdserve_spec_steps_total{<workers>}[$__range])) > 0)
    - title: Retractions
      kind: stat
      about: Times that a request gave up its pages on decode, over the time range. Each is a stall.
      unit: short
      decimals: 0
      queries:
        retractions: sum(increase(pdserve_retractions_total{<workers>}[$__range]))
    - title: Retractions per request
      kind: stat
      about: Over the time range. One request can be retracted several times.
      unit: none
      decimals: 3
      noValue: no requests
      queries:
        retractions: >-
          sum(increase(pdserve_retractions_total{<workers>}[$__range]))
          / (sum(increase(pdserve_time_to_first_token_seconds_count{<workers>}[$__range])) > 0)
    - title: Drafted tokens kept
      kind: stat
      about: The share of verified tokens that were accepted, over the time range.
      unit: percentunit
      noValue: no verify steps
      queries:
        kept: >-
          sum(increase(pdserve_spec_accepted_tokens_total{<workers>}[$__range]))
          / (sum(increase(pdserve_spec_proposed_tokens_total{<workers>}[$__range])) > 0)
    - title: Acceptance length by revision
      about: >-
        Tokens for each verify step. "All steps" also counts steps without a proposal, as n-gram drafts
        and adaptive verification have, and is what a stream gains.
      unit: none
      min: 1
      queries:
        "{{revision}}": >-
          1 + sum by (revision) (rate(pdserve_spec_accepted_tokens_total{<workers>}[<rate>]))
          / (sum by (revision) (rate(pdserve_spec_steps_total{<workers>}[<rate>])) > 0)
        "{{revision}}, all steps": >-
          1 + sum by (revision) (rate(pdserve_spec_accepted_tokens_total{<workers>}[<rate>]))
          / (sum by (revision) (rate(pdserve_inter_token_latency_seconds_count{<workers>}[<rate>])) > 0)
    - title: Retractions by pod
      about: Decode ran out of pages. Give it a larger cache or more replicas.
      unit: ops
      queries:
        "{{pod}}": sum by (pod) (rate(pdserve_retractions_total{<workers>, component="decode"}[<rate>]))
    - title: Acceptance by position
      kind: bargauge
      about: >-
        The share of verify steps that kept the block's n-th token, over the time range.
        Positions near zero call for a smaller blockSize.
      unit: percentunit
      max: 1
      noValue: no verify steps
      queries:
        "{{position}}": >-
          sum by (position) (increase(pdserve_spec_accepted_by_position_total{<workers>}[$__range]))
          / on () group_left () (sum(increase(pdserve_spec_steps_total{<workers>}[$__range])) > 0)
    - title: Prefill spent on resumes
      about: The share of prefilled tokens that were computed again, after a retraction or a failover.
      unit: percentunit
      max: 1
      queries:
        recomputed: >-
          sum(rate(pdserve_recomputed_tokens_total{<workers>}[<rate>]))
          / (sum(rate(pdserve_prefilled_tokens_total{<workers>}[<rate>])) > 0)

  Latency at the routers, for all revisions and pods:
    - title: Time to first token
      about: From a request's arrival at a router to its first token.
      unit: s
      percentiles: pdserve_router_time_to_first_token_seconds_bucket{<routers>}
    - title: Inter-token latency
      about: For each token after the first. Tokens that come together share the wait.
      unit: s
      percentiles: pdserve_router_inter_token_latency_seconds_bucket{<routers>}
    - title: Request duration
      about: From a request's arrival at a router to its last token.
      unit: s
      percentiles: pdserve_router_request_duration_seconds_bucket{<routers>}

  Latency at the workers:
    - title: Time to first token by revision, p90
      about: From a request's arrival at decode to its first token, prefill and transfer included.
      unit: s
      queries:
        "{{revision}}": >-
          histogram_quantile(0.9, sum by (revision, le)
          (rate(pdserve_time_to_first_token_seconds_bucket{<workers>, component="decode"}[<rate>])))
    - title: Time between emissions by revision, p90
      about: With speculation, one emission may hold several tokens.
      unit: s
      queries:
        "{{revision}}": >-
          histogram_quantile(0.9, sum by (revision, le)
          (rate(pdserve_inter_token_latency_seconds_bucket{<workers>, component="decode"}[<rate>])))

  Throughput:
    - title: Generated tokens
      about: Tokens that decode emitted each second.
      unit: short
      queries:
        "{{revision}}": sum by (revision) (rate(pdserve_generated_tokens_total{<workers>}[<rate>]))
    - title: Prefilled tokens
      about: Context tokens that prefill computed each second, resumes included.
      unit: short
      queries:
        "{{revision}}": sum by (revision) (rate(pdserve_prefilled_tokens_total{<workers>}[<rate>]))
    - title: Requests by status
      about: Finished completions, for all revisions and pods. 499 is a client that left.
      unit: reqps
      queries:
        "{{status}}": sum by (status) (rate(pdserve_router_requests_total{<routers>, <completions>}[<rate>]))
    - title: Refused for overload
      about: The share of completions that got 429, apart from tenants' own limits. Queue time shows which role is short.
      unit: percentunit
      max: 1
      queries:
        refused: >-
          (sum(rate(pdserve_router_requests_total{<routers>, <completions>, status="429"}[<rate>]))
          - sum(rate(pdserve_router_tenant_limited_total{<routers>}[<rate>])))
          / (sum(rate(pdserve_router_requests_total{<routers>, <completions>}[<rate>])) > 0)

  Tenants, for all revisions and pods:
    - title: Tokens by tenant
      kind: bargauge
      about: Of requests that ended in the time range. The cached ones are among the prompt's.
      unit: short
      queries:
        "{{tenant}} {{kind}}": sum by (tenant, kind) (increase(pdserve_router_tenant_tokens_total{<routers>}[$__range]))
    - title: Shares of generated tokens
      about: Under overload, tenants of equal priority who want more get equal shares.
      unit: percentunit
      max: 1
      queries:
        "{{tenant}}": >-
          sum by (tenant) (rate(pdserve_router_tenant_tokens_total{<routers>, kind="completion"}[<rate>]))
          / on () group_left ()
          (sum(rate(pdserve_router_tenant_tokens_total{<routers>, kind="completion"}[<rate>])) > 0)
    - title: Requests by tenant
      about: Finished requests, with any status.
      unit: reqps
      queries:
        "{{tenant}}": sum by (tenant) (rate(pdserve_router_tenant_requests_total{<routers>}[<rate>]))
    - title: Refused for a tenant's limit
      about: Requests that got 429 for their key's maxRequests or tokensPerMinute.
      unit: reqps
      queries:
        "{{tenant}}": sum by (tenant) (rate(pdserve_router_tenant_limited_total{<routers>}[<rate>]))

  Queues:
    - title: Waiting requests
      about: A request that is being prefilled also waits on decode, so the lines do not add up.
      unit: short
      queries:
        "{{component}}": sum by (component) (pdserve_requests_waiting{<workers>})
    - title: Running requests
      about: Requests being computed.
      unit: short
      queries:
        "{{pod}} {{component}}": sum by (pod, component) (pdserve_requests_running{<workers>})
    - title: Queue time, p90
      about: From arrival or retraction to getting pages. It shows which role needs more replicas.
      unit: s
      queries:
        "{{component}}": >-
          histogram_quantile(0.9, sum by (component, le)
          (rate(pdserve_queue_time_seconds_bucket{<workers>}[<rate>])))

  Cache:
    - title: Decode cache in use
      about: The share of pages that requests hold. Retractions start at 100%.
      unit: percentunit
      max: 1
      queries:
        "{{pod}}": max by (pod) (pdserve_kv_usage_ratio{<workers>, component="decode"})
    - title: Prefill cache in use
      about: The share of pages that requests hold. Prefill frees them once they have been sent.
      unit: percentunit
      max: 1
      queries:
        "{{pod}}": max by (pod) (pdserve_kv_usage_ratio{<workers>, component="prefill"})
    - title: Resident memory
      about: Host memory, not the GPU's.
      unit: bytes
      queries:
        "{{pod}} {{component}}": max by (pod, component) (process_resident_memory_bytes{job="pdserve", <workers>, component!="router"})

  Prefix cache:
    - title: Prefix cache hits
      about: The share of context tokens that prefill did not have to compute, resumes included.
      unit: percentunit
      max: 1
      queries:
        "{{pod}}": >-
          sum by (pod) (rate(pdserve_prefix_cache_hit_tokens_total{<workers>}[<rate>]))
          / (sum by (pod) (rate(pdserve_prefix_cache_queried_tokens_total{<workers>}[<rate>])) > 0)
    - title: Tokens in the prefix cache
      about: In use or not. Those not in use give way to any request that needs their pages.
      unit: short
      queries:
        "{{pod}} {{component}}": max by (pod, component) (pdserve_prefix_cache_tokens{<workers>})
    - title: Why prefixes missed
      about: Requests whose prompt was not wholly cached, by the cause, for all revisions and pods.
      unit: reqps
      queries:
        "{{reason}}": sum by (reason) (rate(pdserve_router_prefix_misses_total{<routers>}[<rate>]))

  Host tier:
    - title: Host tier in use
      about: The share of kvCache.hostMemory's pages that hold prefixes. Once it is full, the oldest give way.
      unit: percentunit
      max: 1
      queries:
        "{{pod}}": >-
          max by (pod) (pdserve_host_cache_tokens{<workers>})
          / (max by (pod) (pdserve_host_cache_capacity_tokens{<workers>}) > 0)
    - title: Host tier traffic
      about: Tokens per second. If far more are stored than loaded, prefixes leave the tier before they return.
      unit: short
      queries:
        stored: sum(rate(pdserve_host_cache_stored_tokens_total{<workers>}[<rate>]))
        loaded: sum(rate(pdserve_host_cache_loaded_tokens_total{<workers>}[<rate>]))

  Transfers:
    - title: Transfer rate
      about: The same bytes twice, as prefill wrote them and as decode took them up.
      unit: Bps
      queries:
        "{{component}}": sum by (component) (rate(pdserve_kv_transfer_bytes_total{<workers>}[<rate>]))
    - title: Transfer time
      about: Spent writing one request's pages, mostly beside computing.
      unit: s
      percentiles: pdserve_kv_transfer_time_seconds_bucket{<workers>, component="prefill"}
    - title: Transfer faults
      about: Lost handoffs and refused handshakes. Both ends may count the same one.
      unit: ops
      queries:
        "lost, on {{component}}": sum by (component) (rate(pdserve_kv_transfer_failures_total{<workers>}[<rate>]))
        "refused, on {{component}}": >-
          sum by (component) (rate(pdserve_handshakes_total{<workers>, result="refused"}[<rate>]))

  Revisions, at the routers:
    - title: Traffic by revision
      about: Each revision's share of the finished choices. A canary's should be near its percentage.
      unit: percentunit
      queries:
        "{{revision}}": >-
          sum by (revision) (rate(pdserve_router_revision_attempts_total{<routers>, result="ok"}[<rate>]))
          / on () group_left () (sum(rate(pdserve_router_revision_attempts_total{<routers>, result="ok"}[<rate>])) > 0)
    - title: Failures by revision
      about: The share of its choices that a revision refused or lost, even if another then finished them.
      unit: percentunit
      queries:
        "{{revision}}": >-
          sum by (revision) (rate(pdserve_router_revision_attempts_total{<routers>, result="failed"}[<rate>]))
          / (sum by (revision) (rate(pdserve_router_revision_attempts_total{<routers>}[<rate>])) > 0)

  Failovers, for all revisions and pods:
    - title: Failovers by cause
      about: Attempts that a worker did not finish. The router resumes each on another worker.
      unit: ops
      queries:
        "{{cause}}": sum by (cause) (rate(pdserve_router_failovers_total{<routers>}[<rate>]))
    - title: Ready workers
      about: Workers that take new requests, as seen by the router that sees the fewest.
      unit: short
      decimals: 0
      queries:
        "{{role}}": min by (role) (pdserve_router_ready_workers{<routers>})
