# Prometheus rules for Tidecell's /metrics. See docs/billing.md.
groups:
  - name: tidecell
    rules:
      - alert: TidecellAbsent
        expr: absent(tidecell_waiting_jobs)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Tidecell has not been scraped for five minutes."
      - alert: TidecellP0Waits
        expr: tidecell_waiting_jobs{priority="P0"} > 0
        for: 0s
        labels: {severity: critical}
        annotations:
          summary: "A P0 job is waiting. `tidecell why` says for what."
      - alert: TidecellGoldServiceShort
        expr: tidecell_service_short{tier="gold"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} is short of seats."
      - alert: TidecellGuaranteeShort
        expr: tidecell_tenant_gpus{kind="shortfall"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} GPUs of the guarantee of {{ $labels.tenant }} cannot be used."
      - alert: TidecellLongWaits
        expr: tidecell_wait_seconds{priority="P1", percentile="95"} > 600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One P1 job in twenty waits over ten minutes."
      - alert: TidecellSlowToScale
        expr: tidecell_scale_seconds{percentile="95"} > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Services take over 15 minutes to have new replicas ready."
      - alert: TidecellWorkLost
        expr: >-
          tidecell_recent_lost_gpu_seconds / 3600
          > 0.05 * sum without (tenant, resource) (tidecell_allocated{resource="gpu"})
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Evictions waste over 5% of the GPU time in use."
      - alert: TidecellIdleGpus
        expr: >-
          tidecell_used{resource="gpu"} < 0.2 * tidecell_allocated{resource="gpu"}
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.tenant }} uses under a fifth of the GPUs that it holds."
      - alert: TidecellFragmented
        expr: >-
          tidecell_fragmentation_ratio > 0.5
          and on (instance) sum by (instance) (tidecell_waiting_jobs) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Jobs wait while most free GPUs of {{ $labels.pool }} are on nodes in use."
      - alert: TidecellInterference
        expr: tidecell_recent_interference > 5
        for: 0s
        labels: {severity: warning}
        annotations:
          summary: "Batch work has disturbed services over five times in an hour."
      - alert: TidecellConfigurationRefused
        expr: tidecell_configuration_refused > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The configuration in ConfigMaps was refused. `kubectl describe` says why."
