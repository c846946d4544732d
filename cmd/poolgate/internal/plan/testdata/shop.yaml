version: 1
database:
  max_connections: 300
  reserved: 3
  direct: 10          # replication tools, consoles
pooler:
  instances: 2
  max_clients: 250
  server_conns: 120
allowances:
  migrations: 2
  monitoring: 4
  failover: 20
services:
  - name: api
    instances: 6
    autoscale_max: 10
    surge: 25%
    terminating: 2
    pool: 40
    hold: 50ms
    rate: 4000
    deadline: 650ms
    attempts: [2, 3]  # the gateway's, then the client's
    health_every: 10s
    health_probers: 3
  - name: worker
    instances: 2
    surge: 1
    pool: 10
    listeners: 1
    direct: true
