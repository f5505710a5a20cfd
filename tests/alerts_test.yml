# For `promtool test rules`. Each alert has one instance that deserves it; "well" deserves none.
rule_files: [../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="quickset", instance="down"}', values: 0x30}
      - {series: 'up{job="quickset", instance="well"}', values: 1x29 0}
      - {series: 'quickset_requests_refused_total{instance="stuck", status="503"}', values: 0+1x30}
      - {series: 'quickset_requests_refused_total{instance="well", status="400"}', values: 0+1x30}
      - {series: 'quickset_request_success_total{instance="failing", model="m", finished_reason="error"}', values: 0x25 1x4}
      - {series: 'quickset_request_success_total{instance="well", model="m", finished_reason="abort"}', values: 0+1x30}
      - {series: 'quickset_num_requests_waiting{instance="busy", model="m"}', values: 2x30}
      - {series: 'quickset_num_requests_waiting{instance="well", model="m"}', values: 2x24 0 2x4}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="slow", model="m", le="25"}', values: 0+8x30}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="slow", model="m", le="50"}', values: 0+10x30}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="slow", model="m", le="+Inf"}', values: 0+10x30}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="well", model="m", le="25"}', values: 0+99x30}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="well", model="m", le="50"}', values: 0+100x30}
      - {series: 'quickset_time_to_first_token_seconds_bucket{instance="well", model="m", le="+Inf"}', values: 0+100x30}
      - {series: 'quickset_num_preemptions_total{instance="small", model="m"}', values: 0+1x30}
      - {series: 'quickset_num_preemptions_total{instance="well", model="m"}', values: 0x25 1x4}
      - {series: 'quickset_kernel_fallbacks{instance="plain", model="m"}', values: 1x30}
      - {series: 'quickset_kernel_fallbacks{instance="well", model="m"}', values: 0x30}
      - {series: 'quickset_model_load_failures_total{instance="broken", model="m"}', values: 0x25 1x4}
      - {series: 'quickset_model_load_failures_total{instance="well", model="m"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, instance, model) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="QuicksetDown", instance="down"}', value: 1}
          - {labels: '{alertname="QuicksetUnavailable", instance="stuck"}', value: 1}
          - {labels: '{alertname="QuicksetRequestsFail", instance="failing", model="m"}', value: 1}
          - {labels: '{alertname="QuicksetQueueStands", instance="busy", model="m"}', value: 1}
          - {labels: '{alertname="QuicksetSlowFirstToken", instance="slow", model="m"}', value: 1}
          - {labels: '{alertname="QuicksetShortOfMemory", instance="small", model="m"}', value: 1}
          - {labels: '{alertname="QuicksetKernelFallback", instance="plain", model="m"}', value: 1}
          - {labels: '{alertname="QuicksetLoadFails", instance="broken", model="m"}', value: 1}
