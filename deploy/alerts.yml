groups:
  - name: quickset
    rules:
      - alert: QuicksetDown
        expr: up{job="quickset"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or is still loading its model."

      # /metrics still answers when the engine is stuck or has stopped.
      - alert: QuicksetUnavailable
        expr: rate(quickset_requests_refused_total{status="503"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses requests. /health says why."

      - alert: QuicksetRequestsFail
        expr: increase(quickset_request_success_total{finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} on {{ $labels.instance }} ended with an error. See its log."

      - alert: QuicksetQueueStands
        expr: quickset_num_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} on {{ $labels.instance }} never empties. Raise --max-batch or add a replica."

      - alert: QuicksetSlowFirstToken
        expr: histogram_quantile(0.95, rate(quickset_time_to_first_token_seconds_bucket[10m])) > 25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.model }} on {{ $labels.instance }} waits over 25 s for its first token."

      # A full cache is normal, because cached prefixes take whatever is free. Preemption is not.
      - alert: QuicksetShortOfMemory
        expr: increase(quickset_num_preemptions_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} sends running requests back to the queue. Raise --memory or lower --max-batch."

      - alert: QuicksetLoadFails
        expr: increase(quickset_model_load_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} could not be loaded on {{ $labels.instance }}. See its log."

      - alert: QuicksetKernelFallback
        expr: quickset_kernel_fallbacks > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} runs slow reference ops. /health says which and why."
