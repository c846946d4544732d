groups:
  - name: poolgate
    rules:
      # The instance's own diagnosis decides what trouble is. It must have lasted for most
      # of two minutes, whatever its causes, and the alert is named for the commonest.
      - alert: PoolgateInTrouble
        expr: |
          topk by (job, instance, pool) (1, count_over_time(poolgate_diagnosis{level=~"trouble", kind!="draining"}[2m]))
            and on (job, instance, pool) avg_over_time(poolgate_trouble[2m]) > 0.75
            and on (job, instance, pool) poolgate_trouble offset 2m
        labels:
          severity: page
        annotations:
          summary: "Calls on {{ $labels.instance }} wait or fail: {{ $labels.kind }}{{ with $labels.operation }} in {{ . }}{{ end }}. Run poolgate ctl status."

      - alert: PoolgateFleetStoreLost
        expr: poolgate_fleet_store_lost == 1
        for: 2m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} has lost its fleet's store, and serves from its floor. poolgate ctl fleet shows the error."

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
