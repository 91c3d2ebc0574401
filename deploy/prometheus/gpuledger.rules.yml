# Alerts for gpuledger. Each runbook_url is a path in the source tree: docs/monitoring.md shows how
# to point it at your own copy.
groups:
  # These keep the finding's own severity, warning or critical. An `info` finding, such as a
  # desktop on the card, raises nothing.
  - name: gpuledger-findings
    rules:
      - alert: GpuledgerStartDisturbed
        expr: gpuledger_finding_info{code="start_disturbed", severity!="info"}
        annotations:
          summary: "Memory moved while {{ $labels.lease }} was sizing its KV cache"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. `gpuledger status` names the mover.
          runbook_url: docs/runbook.md#start_disturbed

      - alert: GpuledgerStartRaced
        expr: gpuledger_finding_info{code="start_raced", severity!="info"}
        annotations:
          summary: "Memory moved while an engine with no lease was sizing its KV cache"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. `gpuledger status` names the engine
            and the movers.
          runbook_url: docs/runbook.md#start_raced

      - alert: GpuledgerEngineFailed
        expr: gpuledger_finding_info{code="engine_failed", severity!="info"}
        annotations:
          summary: "{{ $labels.lease }} has failed on {{ $labels.instance }}"
          description: "`gpuledger history --kind exit` says how it ended, and what its neighbours did."
          runbook_url: docs/runbook.md#engine_failed

      - alert: GpuledgerOutsideClaim
        expr: gpuledger_finding_info{code="outside_claim", severity!="info"}
        annotations:
          summary: "{{ $labels.lease }} uses a GPU that it did not claim"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. That memory took no turn, and
            nothing checked that it fits.
          runbook_url: docs/runbook.md#outside_claim

      - alert: GpuledgerOverReservation
        expr: gpuledger_finding_info{code="over_reservation", severity!="info"}
        annotations:
          summary: "A tenant has outgrown its reservation"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. `gpuledger status` names it.
          runbook_url: docs/runbook.md#over_reservation

      - alert: GpuledgerReservationNotMade
        expr: gpuledger_finding_info{code="reservation_not_made", severity!="info"}
        annotations:
          summary: "A reservation in the config file on {{ $labels.instance }} was not made"
          description: "Its memory is not set aside. `gpuledger status` says which, and why."
          runbook_url: docs/runbook.md#reservation_not_made

      - alert: GpuledgerKvCacheShrunk
        expr: gpuledger_finding_info{code="kv_cache_shrunk", severity!="info"}
        annotations:
          summary: "{{ $labels.lease }} started with less KV cache than usual"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. It serves fewer requests at once
            until it is restarted.
          runbook_url: docs/runbook.md#kv_cache_shrunk

      - alert: GpuledgerOrphanedMemory
        expr: gpuledger_finding_info{code="orphaned_memory", severity!="info"}
        for: 5m
        annotations:
          summary: "{{ $labels.lease }} has ended, and its memory has not come back"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. `gpuledger status` gives the PIDs.
          runbook_url: docs/runbook.md#orphaned_memory

      - alert: GpuledgerClaimSqueezed
        expr: gpuledger_finding_info{code="claim_squeezed", severity!="info"}
        for: 2m
        annotations:
          summary: "Others have taken memory that {{ $labels.lease }} has claimed"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. It will run out of memory if it
            grows into its claim.
          runbook_url: docs/runbook.md#claim_squeezed

      - alert: GpuledgerLowHeadroom
        expr: gpuledger_finding_info{code="low_headroom", severity!="info"}
        for: 5m
        annotations:
          summary: "Under 512 MiB is free on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: The card is shared, and the next allocation on it may fail.
          runbook_url: docs/runbook.md#low_headroom

      - alert: GpuledgerTurnOverdue
        expr: gpuledger_finding_info{code="turn_overdue", severity!="info"}
        annotations:
          summary: "{{ $labels.lease }} did not become ready within its turn"
          description: >-
            On GPU {{ $labels.gpu }} of {{ $labels.instance }}. Others may now start beside it.
          runbook_url: docs/runbook.md#turn_overdue

      - alert: GpuledgerStoreFailing
        expr: gpuledger_finding_info{code="store_failing", severity!="info"}
        for: 5m
        annotations:
          summary: "gpuledger on {{ $labels.instance }} cannot write its store"
          description: It goes on in memory. A restart would lose the changes since the last write.
          runbook_url: docs/runbook.md#store_failing

  - name: gpuledger-capacity
    rules:
      # A finding clears when its lease ends, so no scrape may see it for a start that died.
      - alert: GpuledgerDisturbedStartFailed
        expr: increase(gpuledger_turns_failed_total{verdict="disturbed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "An engine on {{ $labels.instance }} died during a disturbed start"
          description: "`gpuledger history` names the engine and the mover."
          runbook_url: docs/runbook.md#start_disturbed

      # `for` is longer than the window, so a single step does not count as growth. New claims do
      # not count either. A lease that grows into its claim leaves `available` unchanged.
      - alert: GpuledgerGpuFillingUp
        expr: |
          predict_linear(gpuledger_gpu_used_bytes[10m], 3600) > gpuledger_gpu_capacity_bytes
          and predict_linear(gpuledger_gpu_available_bytes[10m], 3600) <= 0
          and gpuledger_gpu_claimed_bytes > 0
          and changes(gpuledger_gpu_claimed_bytes[10m]) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} will be full within the hour"
          description: Memory outside every claim has grown steadily for 15 minutes.
          runbook_url: docs/runbook.md#gpu-filling-up

      # One cold compile can hold the turn for 13 minutes.
      - alert: GpuledgerLongQueue
        expr: gpuledger_queue_longest_wait_seconds > 20 * 60
        labels:
          severity: warning
        annotations:
          summary: "A lease is still waiting for GPU {{ $labels.gpu }} of {{ $labels.instance }}"
          description: "It has waited for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#long-queue

      # Kubernetes retries a failing container at least every 5 minutes.
      - alert: GpuledgerRepeatedRefusals
        expr: increase(gpuledger_refusals_total[30m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "gpuledger on {{ $labels.instance }} keeps refusing leases: {{ $labels.reason }}"
          description: "`gpuledger history` names them, with the figures."
          runbook_url: docs/runbook.md#repeated-refusals

  - name: gpuledger-health
    rules:
      - alert: GpuledgerReadingsStale
        expr: gpuledger_gpu_readable == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} cannot be read"
          description: Nothing is granted on it, and its figures are unknown.
          runbook_url: docs/runbook.md#gpu_unreadable

      - alert: GpuledgerDaemonMissing
        expr: up{job=~".*gpuledger.*"} == 0 or absent(up{job=~".*gpuledger.*"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'No gpuledger daemon answers on {{ or $labels.instance "any node" }}'
          description: Running engines are not affected. New ones start without admission or audit.
          runbook_url: docs/runbook.md#daemon-missing

  # This uses vLLM's own metrics, and never fires if they are not scraped. A full cache is no
  # problem unless requests wait. vLLM renamed the gauge in 0.11.
  - name: gpuledger-engines
    rules:
      - alert: GpuledgerKvCachePressure
        expr: |
          (avg_over_time(vllm:kv_cache_usage_perc[5m]) or avg_over_time(vllm:gpu_cache_usage_perc[5m])) > 0.9
          and (min_over_time(vllm:num_requests_waiting[5m]) > 0 or rate(vllm:num_preemptions_total[5m]) > 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} is short of KV cache"
          description: >-
            The cache is {{ $value | humanizePercentage }} full, and requests wait or are preempted.
          runbook_url: docs/runbook.md#kv-cache-pressure
