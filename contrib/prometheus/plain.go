package promgate

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/metrics"
)

// NewDBStatsCollector replaces collectors.NewDBStatsCollector, which on a gated
// *sql.DB would see virtual connections and no waits. It gives the same go_sql_*
// metrics from the gate. A refusal counts as a wait.
func NewDBStatsCollector(gate *poolgate.Gate, dbName string) prometheus.Collector {
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	return newPlain(gate, prometheus.Labels{"db_name": dbName}, func(s *poolgate.Stats, p metrics.Plain) []plainMetric {
		// A registry that also has an ungated pool's collector insists on the same help.
		return []plainMetric{
			{"go_sql_max_open_connections", gauge, float64(p.Max), "Maximum number of open connections to the database."},
			{"go_sql_open_connections", gauge, float64(s.Conns.Open), "The number of established connections both in use and idle."},
			{"go_sql_in_use_connections", gauge, float64(p.InUse), "The number of connections currently in use."},
			{"go_sql_idle_connections", gauge, float64(s.Conns.Idle), "The number of idle connections."},
			{"go_sql_wait_count_total", counter, float64(p.Waits), "The total number of connections waited for."},
			{"go_sql_wait_duration_seconds_total", counter, p.Waited.Seconds(), "The total time blocked waiting for a new connection."},
			{"go_sql_max_idle_closed_total", counter, 0, "The total number of connections closed due to SetMaxIdleConns."},
			{"go_sql_max_idle_time_closed_total", counter, float64(s.Conns.ClosedIdle), "The total number of connections closed due to SetConnMaxIdleTime."},
			{"go_sql_max_lifetime_closed_total", counter, float64(s.Conns.ClosedLifetime), "The total number of connections closed due to SetConnMaxLifetime."},
		}
	})
}

// NewPgxPoolCollector replaces a collector of pgxpool.Stat, which behind a gate
// would see no waits. It gives the pgxpool_* metrics of
// github.com/IBM/pgxpoolprometheus from the gate. A refusal counts as an empty
// acquire that was cancelled. The labels may be nil.
func NewPgxPoolCollector(gate *poolgate.Gate, labels prometheus.Labels) prometheus.Collector {
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	return newPlain(gate, labels, func(s *poolgate.Stats, p metrics.Plain) []plainMetric {
		return []plainMetric{
			{"pgxpool_max_conns", gauge, float64(p.Max), "Connections that may be in use now."},
			{"pgxpool_total_conns", gauge, float64(s.Conns.Open), "Connections open or being opened."},
			{"pgxpool_acquired_conns", gauge, float64(p.InUse), "Connections in use."},
			{"pgxpool_idle_conns", gauge, float64(s.Conns.Idle), "Idle connections."},
			{"pgxpool_constructing_conns", gauge, float64(s.Conns.Connecting), "Connections being opened."},
			{"pgxpool_acquire_count", counter, float64(s.Admitted), "Acquires that got a connection."},
			{"pgxpool_acquire_duration_ns", counter, float64(p.Waited), "Nanoseconds spent in acquires."},
			{"pgxpool_empty_acquire", counter, float64(p.Waits), "Acquires that waited or were refused."},
			{"pgxpool_empty_acquire_wait_time_ns", counter, float64(p.Waited), "Nanoseconds that those acquires waited."},
			{"pgxpool_canceled_acquire_count", counter, float64(p.GaveUp), "Acquires that got no connection."},
			{"pgxpool_new_conns_count", counter, float64(s.Conns.Dials), "Attempts to open a connection."},
			{"pgxpool_max_lifetime_destroy_count", counter, float64(s.Conns.ClosedLifetime), "Connections closed for their age."},
			{"pgxpool_max_idle_destroy_count", counter, float64(s.Conns.ClosedIdle), "Connections closed for being idle."},
		}
	})
}

type plainMetric struct {
	name  string
	kind  prometheus.ValueType
	value float64
	help  string
}

type plain struct {
	gate  *poolgate.Gate
	read  func(*poolgate.Stats, metrics.Plain) []plainMetric
	descs []*prometheus.Desc
}

func newPlain(gate *poolgate.Gate, labels prometheus.Labels, read func(*poolgate.Stats, metrics.Plain) []plainMetric) *plain {
	c := &plain{gate: gate, read: read}
	for _, m := range read(new(poolgate.Stats), metrics.Plain{}) {
		c.descs = append(c.descs, prometheus.NewDesc(m.name, m.help, nil, labels))
	}
	return c
}

func (c *plain) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *plain) Collect(out chan<- prometheus.Metric) {
	stats := c.gate.Stats()
	for i, m := range c.read(&stats, metrics.PlainOf(&stats)) {
		out <- prometheus.MustNewConstMetric(c.descs[i], m.kind, m.value)
	}
}
