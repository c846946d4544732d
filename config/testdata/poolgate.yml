max_conns: 30
max_wait: 2s
classes:
  critical:
    reserve: 4
  batch:
    max_conns: 6
    max_hold: 1m
operations:
  monthly-report:
    max_conns: 2
phases:
  peak:
    lasts: 2h
    settings:
      max_conns: 60
      classes:
        batch:
          paused: true
