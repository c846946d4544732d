groups:
  - name: poolgate
    rules:
      # Batch and monitor work is meant to give way, and an operator's own
      # pauses, blocks and drains are no news.
      - alert: PoolgateRefusingWork
        expr: |
          sum by (job, pool, class) (rate(poolgate_refused_total{class!~"batch|monitor", reason!~"paused|blocked|draining|closed"}[2m]))
            / (sum by (job, pool, class) (rate(poolgate_admitted_total[2m])) + sum by (job, pool, class) (rate(poolgate_refused_total[2m])))
            > 0.02
        for: 2m
        labels:
          severity: page
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.class }} calls get no connection. Run poolgate ctl status."

      - alert: PoolgateBreakerOpen
        expr: avg_over_time(poolgate_breaker_state{state="closed"}[1m]) == 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "The circuit breaker of {{ $labels.instance }} stays open. Check the database."

      - alert: PoolgateSlowAcquire
        expr: histogram_quantile(0.99, sum by (job, pool, class, le) (rate(poolgate_wait_seconds_bucket{class!~"batch|monitor"}[5m]))) > 0.25
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.class }} calls queue for connections. Run poolgate ctl status."

      - alert: PoolgateLeak
        expr: poolgate_leaks > 0
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} has leaked connections. poolgate ctl holders names the code."

      - alert: PoolgateConfigRefused
        expr: poolgate_config_file_refused == 1
        for: 2m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and would not start with it."

      - alert: PoolgateVersionsDiffer
        expr: count by (job, pool) (count by (job, pool, version) (poolgate_config_version)) > 1
        for: 30m
        labels:
          severity: ticket
        annotations:
          summary: "Instances of {{ $labels.job }} run different configs. Run poolgate ctl config versions."
