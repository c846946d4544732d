rule_files: [../alerts.yml]
evaluation_interval: 15s
tests:
  - name: lasting refusals page, but not those of batch work or of an operator
    interval: 15s
    input_series:
      - series: 'poolgate_admitted_total{job="j", pool="p", class="critical"}'
        values: 0+90x40
      - series: 'poolgate_refused_total{job="j", pool="p", class="critical", reason="deadline"}'
        values: 0+10x40
      - series: 'poolgate_admitted_total{job="j", pool="p", class="batch"}'
        values: 0+1x40
      - series: 'poolgate_refused_total{job="j", pool="p", class="batch", reason="deadline"}'
        values: 0+99x40
      - series: 'poolgate_admitted_total{job="j", pool="p", class="default"}'
        values: 0+1x40
      - series: 'poolgate_refused_total{job="j", pool="p", class="default", reason="blocked"}'
        values: 0+99x40
    alert_rule_test:
      - eval_time: 1m
        alertname: PoolgateRefusingWork
      - eval_time: 5m
        alertname: PoolgateRefusingWork
        exp_alerts:
          - exp_labels: {severity: page, job: j, pool: p, class: critical}
            exp_annotations:
              summary: "10% of critical calls get no connection. Run poolgate ctl status."

  - name: one burst of refusals does not page
    interval: 15s
    input_series:
      - series: 'poolgate_admitted_total{job="j", pool="p", class="default"}'
        values: 0+100x40
      - series: 'poolgate_refused_total{job="j", pool="p", class="default", reason="shedding"}'
        values: 0x8 500x32
    alert_rule_test:
      - eval_time: 3m
        alertname: PoolgateRefusingWork
      - eval_time: 4m
        alertname: PoolgateRefusingWork
      - eval_time: 4m15s
        alertname: PoolgateRefusingWork
      - eval_time: 5m
        alertname: PoolgateRefusingWork

  - name: a breaker that stays open pages, and one that closes again does not
    interval: 15s
    input_series:
      - series: 'poolgate_breaker_state{job="j", pool="p", instance="a", state="closed"}'
        values: 1x4 0x20
      - series: 'poolgate_breaker_state{job="j", pool="p", instance="b", state="closed"}'
        values: 1x12 0x2 1x10
    alert_rule_test:
      - eval_time: 4m
        alertname: PoolgateBreakerOpen
        exp_alerts:
          - exp_labels: {severity: page, job: j, pool: p, instance: a, state: closed}
            exp_annotations:
              summary: "The circuit breaker of a stays open. Check the database."

  - name: slow acquires count for all but batch work
    interval: 15s
    input_series:
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="default", le="0.25"}'
        values: 0+90x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="default", le="0.5"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="default", le="+Inf"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="critical", le="0.25"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="critical", le="0.5"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="critical", le="+Inf"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="batch", le="0.25"}'
        values: 0+0x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="batch", le="0.5"}'
        values: 0+100x60
      - series: 'poolgate_wait_seconds_bucket{job="j", pool="p", class="batch", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - eval_time: 10m
        alertname: PoolgateSlowAcquire
        exp_alerts:
          - exp_labels: {severity: ticket, job: j, pool: p, class: default}
            exp_annotations:
              summary: "default calls queue for connections. Run poolgate ctl status."

  - name: leaks and a refused file
    interval: 15s
    input_series:
      - series: 'poolgate_leaks{job="j", pool="p", instance="a"}'
        values: 0x4 2x40
      - series: 'poolgate_config_file_refused{job="j", pool="p", instance="a"}'
        values: 0x4 1x40
    alert_rule_test:
      - eval_time: 4m
        alertname: PoolgateLeak
      - eval_time: 7m
        alertname: PoolgateLeak
        exp_alerts:
          - exp_labels: {severity: ticket, job: j, pool: p, instance: a}
            exp_annotations:
              summary: "a has leaked connections. poolgate ctl holders names the code."
      - eval_time: 2m
        alertname: PoolgateConfigRefused
      - eval_time: 4m
        alertname: PoolgateConfigRefused
        exp_alerts:
          - exp_labels: {severity: ticket, job: j, pool: p, instance: a}
            exp_annotations:
              summary: "a refused its config file, and would not start with it."

  - name: versions may differ for the length of a canary
    interval: 15s
    input_series:
      - series: 'poolgate_config_version{job="j", pool="p", instance="a", version="1"}'
        values: 1x140
      - series: 'poolgate_config_version{job="j", pool="p", instance="b", version="2"}'
        values: 1x140
    alert_rule_test:
      - eval_time: 10m
        alertname: PoolgateVersionsDiffer
      - eval_time: 32m
        alertname: PoolgateVersionsDiffer
        exp_alerts:
          - exp_labels: {severity: ticket, job: j, pool: p}
            exp_annotations:
              summary: "Instances of j run different configs. Run poolgate ctl config versions."
