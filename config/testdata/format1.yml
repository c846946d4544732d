# Every key of version 1. All later releases read this file, with this meaning.
version: 1
max_conns: 30
max_queue: 500
max_wait: 2s
mode: observe
leak_after: 15s
draining: true
retries_frozen: true
classes:
  reports:
    priority: 150
    reserve: 1
    max_conns: 6
    max_wait: 20s
    max_statement: 30s
    max_hold: 1m
    margin: 100ms
    paused: true
callers:
  github.com/riverqueue/river: reports
operations:
  monthly-report:
    max_conns: 2
    blocked: true
conns:
  min: 4
  connect_timeout: 3s
  max_dials: 5
  max_lifetime: 40m
  max_idle_time: 7m
  grace: 25ms
  stop_timeout: 4s
  discard_changed: true
breaker:
  wait: 800ms
  for: 45s
  force: closed
phases:
  peak:
    lasts: 2h
    schedule: "0 9 * * MON-FRI"
    time_zone: Asia/Kolkata
    settings:
      max_conns: 60
