# go run . -config poolgate.yml, then edit this file while it runs.
max_conns: 10
max_wait: 2s

classes:
  critical:
    reserve: 2
  batch:
    max_conns: 4
    max_wait: 20s

phases:
  warm-up:
    lasts: 30m
    schedule: "0 9 * * MON-FRI"
    time_zone: Asia/Kolkata
    settings:
      max_conns: 30
  peak:
    lasts: 2h
    settings:
      max_conns: 30
      classes:
        batch:
          paused: true
