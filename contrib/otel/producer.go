// Package otelgate exports a gate's metrics to OpenTelemetry, and traces waits
// for a connection.
package otelgate

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/instrumentation"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/metrics"
)

const scopeName = "github.com/poolgate/poolgate/contrib/otel"

// Config adjusts a [Producer]. The zero value is ready to use.
type Config struct {
	// Pool is the attribute db.client.connection.pool.name. Empty means the name
	// that Manager has for it, or else "default".
	Pool string
	// Manager adds the phase, the overrides and the config's version.
	Manager *config.Manager
	// MaxOperations is how many operations get series of their own; the rest are
	// "other". Zero means 50, and a negative number none.
	MaxOperations int
}

// Producer gives the db.client.connection.* metrics of the database client
// conventions, and the poolgate.* ones. Pass it to a reader with
// metric.WithProducer.
//
// The gate already keeps histograms, which no instrument can take whole, and
// recording each call a second time would cost the work. Sums and histograms
// are cumulative.
type Producer struct{ pools []*source }

// source is one pool.
type source struct {
	gate    *poolgate.Gate
	reader  *metrics.Reader
	pool    attribute.KeyValue
	started time.Time
}

// NewProducer returns a producer for gate.
func NewProducer(gate *poolgate.Gate, cfg Config) *Producer {
	if cfg.Pool == "" && cfg.Manager != nil {
		cfg.Pool = cfg.Manager.For(gate).Pool()
	}
	return &Producer{[]*source{{
		gate: gate, reader: metrics.NewReader(gate, metrics.Config{Manager: cfg.Manager, MaxOperations: cfg.MaxOperations}), started: time.Now(),
		pool: attribute.String("db.client.connection.pool.name", cmp.Or(cfg.Pool, "default")),
	}}}
}

// All returns a producer for every pool of [config.Manager.All], each by its name.
func All(m *config.Manager) *Producer {
	p := &Producer{}
	for _, m := range m.All() {
		p.pools = append(p.pools, NewProducer(m.Gate(), Config{Manager: m}).pools...)
	}
	return p
}

// Produce implements metric.Producer. It uses no connection.
func (p *Producer) Produce(context.Context) ([]metricdata.ScopeMetrics, error) {
	var all []metricdata.Metrics
	for _, pool := range p.pools {
		for _, m := range pool.read() {
			if i := slices.IndexFunc(all, func(other metricdata.Metrics) bool { return other.Name == m.Name }); i >= 0 {
				all[i].Data = joined(all[i].Data, m.Data)
			} else {
				all = append(all, m)
			}
		}
	}
	return []metricdata.ScopeMetrics{{Scope: instrumentation.Scope{Name: scopeName}, Metrics: all}}, nil
}

// joined returns the points of one metric from two pools, since a scope may have a name only once.
func joined(a, b metricdata.Aggregation) metricdata.Aggregation {
	switch a := a.(type) {
	case metricdata.Gauge[float64]:
		return metricdata.Gauge[float64]{DataPoints: append(a.DataPoints, b.(metricdata.Gauge[float64]).DataPoints...)}
	case metricdata.Sum[float64]:
		return sum(a.IsMonotonic, append(a.DataPoints, b.(metricdata.Sum[float64]).DataPoints...)...)
	case metricdata.Sum[int64]:
		return sum(a.IsMonotonic, append(a.DataPoints, b.(metricdata.Sum[int64]).DataPoints...)...)
	}
	return cumulative(append(a.(metricdata.Histogram[float64]).DataPoints, b.(metricdata.Histogram[float64]).DataPoints...)...)
}

func (s *source) read() []metricdata.Metrics {
	reading := s.reader.Read()
	c := collection{s, time.Now()}
	all := c.conventional(&reading.Stats)
	byFamily := map[*metrics.Family][]metrics.Sample{}
	for _, s := range reading.Samples {
		byFamily[s.Family] = append(byFamily[s.Family], s)
	}
	for _, f := range metrics.Families() {
		if len(byFamily[f]) == 0 {
			continue
		}
		m := metricdata.Metrics{Name: "poolgate." + f.Name, Description: f.Help, Data: c.aggregate(f, byFamily[f])}
		if f.Seconds {
			m.Unit = "s"
		}
		all = append(all, m)
	}
	return all
}

// collection is a pool at one moment.
type collection struct {
	*source
	now time.Time
}

func (c collection) aggregate(f *metrics.Family, samples []metrics.Sample) metricdata.Aggregation {
	var points []metricdata.DataPoint[float64]
	var histograms []metricdata.HistogramDataPoint[float64]
	for _, s := range samples {
		attrs := make([]attribute.KeyValue, len(f.Labels))
		for i, name := range f.Labels {
			attrs[i] = attribute.String(name, s.Labels[i])
		}
		if f.Kind == metrics.Histogram {
			histograms = append(histograms, c.histogram(s.Times, attrs...))
		} else {
			points = append(points, point(c, s.Value, attrs...))
		}
	}
	switch f.Kind {
	case metrics.Histogram:
		return cumulative(histograms...)
	case metrics.Counter:
		return sum(true, points...)
	}
	return metricdata.Gauge[float64]{DataPoints: points}
}

func (c collection) conventional(s *poolgate.Stats) []metricdata.Metrics {
	const prefix, conns = "db.client.connection.", "{connection}"
	level := func(n int) metricdata.Aggregation { return sum(false, point(c, int64(n))) }
	state := attribute.Key(prefix + "state")
	plain := metrics.PlainOf(s)
	return []metricdata.Metrics{
		{Name: prefix + "count", Unit: conns, Description: "Connections in each state.",
			Data: sum(false, point(c, int64(s.Conns.Idle), state.String("idle")), point(c, int64(plain.InUse), state.String("used")))},
		{Name: prefix + "limit", Unit: conns, Description: "Connections that may be in use now.", Data: level(plain.Max)},
		{Name: prefix + "max", Unit: conns, Description: "The limit, by its name in earlier conventions.", Data: level(plain.Max)},
		{Name: prefix + "idle.max", Unit: conns, Description: "The most idle connections allowed.", Data: level(s.MaxConns)},
		{Name: prefix + "idle.min", Unit: conns, Description: "Connections kept open ahead of need.", Data: level(c.gate.Config().Conns.Min)},
		{Name: prefix + "pending_requests", Unit: "{request}", Description: "Callers in the queue.", Data: level(s.Waiting)},
		{Name: prefix + "timeouts", Unit: "{timeout}", Description: "Calls that got no connection.", Data: sum(true, point(c, int64(plain.GaveUp)))},
		{Name: prefix + "wait_time", Unit: "s", Description: "Wait for a connection.", Data: cumulative(c.histogram(&s.Wait))},
		{Name: prefix + "use_time", Unit: "s", Description: "Time that a connection was held.", Data: cumulative(c.histogram(&s.Hold))},
	}
}

func point[N int64 | float64](c collection, value N, attrs ...attribute.KeyValue) metricdata.DataPoint[N] {
	return metricdata.DataPoint[N]{Attributes: attribute.NewSet(append(attrs, c.pool)...), StartTime: c.started, Time: c.now, Value: value}
}

func sum[N int64 | float64](monotonic bool, points ...metricdata.DataPoint[N]) metricdata.Aggregation {
	return metricdata.Sum[N]{DataPoints: points, Temporality: metricdata.CumulativeTemporality, IsMonotonic: monotonic}
}

func cumulative(points ...metricdata.HistogramDataPoint[float64]) metricdata.Aggregation {
	return metricdata.Histogram[float64]{DataPoints: points, Temporality: metricdata.CumulativeTemporality}
}

func (c collection) histogram(times *poolgate.Distribution, attrs ...attribute.KeyValue) metricdata.HistogramDataPoint[float64] {
	counts := append(metrics.Cumulative(times), times.Count)
	for i := len(counts) - 1; i > 0; i-- {
		counts[i] -= counts[i-1]
	}
	return metricdata.HistogramDataPoint[float64]{
		Attributes: attribute.NewSet(append(attrs, c.pool)...), StartTime: c.started, Time: c.now,
		Count: times.Count, Sum: times.Sum.Seconds(), Bounds: metrics.Bounds(), BucketCounts: counts,
	}
}
