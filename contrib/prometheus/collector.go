// Package promgate exports a gate's metrics to Prometheus. They are read from
// a snapshot at each scrape, which uses no connection.
//
// Alert rules are in alerts.yml beside this package, and a Grafana dashboard in
// dashboard.json.
package promgate

import (
	"cmp"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/metrics"
)

// Config adjusts a [Collector]. The zero value is ready to use.
type Config struct {
	// Pool is the label "pool", which tells the gates of one process apart.
	// Empty means the name that Manager has for it, or else "default".
	Pool string
	// Manager adds the phase, the overrides and the config's version.
	Manager *config.Manager
	// MaxOperations is how many operations get series of their own; the rest are
	// "other". Zero means 50, and a negative number none.
	MaxOperations int
}

// Collector is a prometheus.Collector of the poolgate_* metrics.
type Collector struct {
	pools    []pool
	requests *prometheus.HistogramVec
}

type pool struct {
	reader *metrics.Reader
	descs  map[*metrics.Family]*prometheus.Desc
}

// NewCollector returns a collector for gate.
func NewCollector(gate *poolgate.Gate, cfg Config) *Collector {
	if cfg.Pool == "" && cfg.Manager != nil {
		cfg.Pool = cfg.Manager.For(gate).Pool()
	}
	labels := prometheus.Labels{"pool": cmp.Or(cfg.Pool, "default")}
	return &Collector{
		pools: []pool{newPool(gate, cfg, labels)},
		requests: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "poolgate_request_seconds", Help: "Time to answer an HTTP request.", ConstLabels: labels, Buckets: metrics.Bounds(),
		}, []string{"code"}),
	}
}

// All returns a collector for every pool of [config.Manager.All], each by its
// name. Request times have the name of m's own.
func All(m *config.Manager) *Collector {
	c := NewCollector(m.Gate(), Config{Manager: m})
	for _, other := range m.All() {
		if other != m {
			c.pools = append(c.pools, newPool(other.Gate(), Config{Manager: other}, prometheus.Labels{"pool": other.Pool()}))
		}
	}
	return c
}

func newPool(gate *poolgate.Gate, cfg Config, labels prometheus.Labels) pool {
	p := pool{
		reader: metrics.NewReader(gate, metrics.Config{Manager: cfg.Manager, MaxOperations: cfg.MaxOperations}),
		descs:  map[*metrics.Family]*prometheus.Desc{},
	}
	for _, f := range metrics.Families() {
		name := "poolgate_" + f.Name
		if f.Seconds {
			name += "_seconds"
		}
		if f.Kind == metrics.Counter {
			name += "_total"
		}
		p.descs[f] = prometheus.NewDesc(name, f.Help, f.Labels, labels)
	}
	return p
}

// Handler serves the metrics of c and those of Prometheus's default registry.
// Use it in place of registering c there.
func (c *Collector) Handler() http.Handler {
	own := prometheus.NewRegistry()
	own.MustRegister(c)
	return promhttp.HandlerFor(prometheus.Gatherers{own, prometheus.DefaultGatherer}, promhttp.HandlerOpts{})
}

// Instrument records the time of each request to next, which the gate cannot
// see. Put it outside httpgate's middleware, so that refusals count too.
func (c *Collector) Instrument(next http.Handler) http.Handler {
	return promhttp.InstrumentHandlerDuration(c.requests, next)
}

// Describe implements prometheus.Collector.
func (c *Collector) Describe(out chan<- *prometheus.Desc) {
	for _, p := range c.pools {
		for _, desc := range p.descs {
			out <- desc
		}
	}
	c.requests.Describe(out)
}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	for _, p := range c.pools {
		p.collect(out)
	}
	c.requests.Collect(out)
}

func (p pool) collect(out chan<- prometheus.Metric) {
	bounds := metrics.Bounds()
	for _, s := range p.reader.Read().Samples {
		desc := p.descs[s.Family]
		switch s.Kind {
		case metrics.Gauge:
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, s.Value, s.Labels...)
		case metrics.Counter:
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, s.Value, s.Labels...)
		case metrics.Histogram:
			buckets := make(map[float64]uint64, len(bounds))
			for i, n := range metrics.Cumulative(s.Times) {
				buckets[bounds[i]] = n
			}
			out <- prometheus.MustNewConstHistogram(desc, s.Times.Count, s.Times.Sum.Seconds(), buckets, s.Labels...)
		}
	}
}
