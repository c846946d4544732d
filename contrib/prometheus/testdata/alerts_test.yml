rule_files: [../alerts.yml]
evaluation_interval: 15s
tests:
  - name: lasting trouble pages with its commonest cause, and a burst, a notice, a drain or a bad start does not
    interval: 15s
    input_series:
      - series: 'poolgate_trouble{job="j", pool="p", instance="a"}'
        values: 0x8 1x40
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="a", level="trouble", kind="stuck", operation="pay"}'
        values: _x9 1 1 _ 1 1 1 _ 1 1 1 _ 1x20
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="a", level="trouble", kind="pool_full"}'
        values: _x11 1 _ _ _ 1 _ _ _ 1
      - series: 'poolgate_trouble{job="j", pool="p", instance="burst"}'
        values: 0x12 1x3 0x20
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="burst", level="trouble", kind="pool_full"}'
        values: _x13 1x3
      - series: 'poolgate_trouble{job="j", pool="p", instance="batch"}'
        values: 0x40
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="batch", level="notice", kind="slow_work", operation="export"}'
        values: 1x40
      - series: 'poolgate_trouble{job="j", pool="p", instance="leaving"}'
        values: 0x40
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="leaving", level="trouble", kind="draining"}'
        values: 1x40
      - series: 'poolgate_trouble{job="j", pool="p", instance="new"}'
        values: _x18 1x2
      - series: 'poolgate_diagnosis{job="j", pool="p", instance="new", level="trouble", kind="connecting"}'
        values: _x18 1x2
    alert_rule_test:
      - eval_time: 3m
        alertname: PoolgateInTrouble
      - eval_time: 5m
        alertname: PoolgateInTrouble
        exp_alerts:
          - exp_labels: {severity: page, job: j, pool: p, instance: a, level: trouble, kind: stuck, operation: pay}
            exp_annotations:
              summary: "Calls on a wait or fail: stuck in pay. Run poolgate ctl status."

  - name: a store that stays lost is named
    interval: 15s
    input_series:
      - series: 'poolgate_fleet_store_lost{job="j", pool="p", instance="a"}'
        values: 0x4 1x40
      - series: 'poolgate_fleet_store_lost{job="j", pool="p", instance="b"}'
        values: 0x12 1x3 0x20
    alert_rule_test:
      - eval_time: 4m
        alertname: PoolgateFleetStoreLost
        exp_alerts:
          - exp_labels: {severity: ticket, job: j, pool: p, instance: a}
            exp_annotations:
              summary: "a has lost its fleet's store, and serves from its floor. poolgate ctl fleet shows the error."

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
