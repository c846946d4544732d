# go run . -config poolgate.yml, then edit this file while it runs.
# Keys outside "pools" are for the primary.
max_conns: 10
max_wait: 2s

classes:
  critical:
    reserve: 2
  batch:
    max_conns: 4
    max_wait: 20s

operations:
  POST /transfers:
    max_wait: 500ms
    max_statement: 400ms

# Remove this if you give -dsn with no -replica-dsn.
pools:
  replica:
    max_conns: 6
    operations:
      GET /export:
        max_statement: 20s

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
