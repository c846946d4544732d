package otelgate_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/semconv/v1.45.0/dbconv"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/config"
	otelgate "github.com/poolgate/poolgate/contrib/otel"
)

// threeCalls makes one call that is admitted at once, one that is refused
// after 200 ms, and one that is admitted after 100 ms.
func threeCalls(ctx context.Context, t *testing.T) *poolgate.Gate {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 1, MaxWait: 200 * time.Millisecond, OnWait: otelgate.TraceWait})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(gate.Close)
	first, err := gate.Acquire(ctx)
	if err != nil {
		t.Fatal(err)
	}
	time.AfterFunc(300*time.Millisecond, first.Release)
	if _, err := gate.Acquire(ctx); err == nil {
		t.Fatal("the second call was admitted")
	}
	third, err := gate.Acquire(ctx)
	if err != nil {
		t.Fatal(err)
	}
	third.Release()
	return gate
}

func TestWaitsAndRefusalsBecomeSpans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recorder := tracetest.NewSpanRecorder()
		ctx, request := trace.NewTracerProvider(trace.WithSpanProcessor(recorder)).Tracer("test").Start(t.Context(), "request")
		threeCalls(ctx, t)
		var got []string
		for _, s := range recorder.Ended() {
			if !slices.Contains(s.Attributes(), attribute.String("poolgate.bound", "pool")) {
				t.Errorf("%v does not name the limit", s.Attributes())
			}
			got = append(got, fmt.Sprint(s.Name(), " ", s.EndTime().Sub(s.StartTime()), s.Status().Code == codes.Error, s.Parent().Equal(request.SpanContext())))
		}
		if want := []string{"poolgate.wait 200ms true true", "poolgate.wait 100ms false true"}; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

func TestMetricsFollowTheConventions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := metric.NewManualReader(metric.WithProducer(otelgate.NewProducer(threeCalls(t.Context(), t), otelgate.Config{Pool: "main"})))
		metric.NewMeterProvider(metric.WithReader(reader))
		var collected metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &collected); err != nil {
			t.Fatal(err)
		}
		got := map[string]metricdata.Metrics{}
		for _, m := range collected.ScopeMetrics[0].Metrics {
			got[m.Name] = m
		}
		for _, want := range []interface {
			Name() string
			Unit() string
		}{
			dbconv.ClientConnectionCount{}, dbconv.ClientConnectionLimit{}, dbconv.ClientConnectionIdleMax{}, dbconv.ClientConnectionIdleMin{},
			dbconv.ClientConnectionPendingRequests{}, dbconv.ClientConnectionTimeouts{}, dbconv.ClientConnectionWaitTime{}, dbconv.ClientConnectionUseTime{},
		} {
			if got[want.Name()].Unit != want.Unit() {
				t.Errorf("%s has the unit %q, want %q", want.Name(), got[want.Name()].Unit, want.Unit())
			}
		}
		timeouts := got["db.client.connection.timeouts"].Data.(metricdata.Sum[int64]).DataPoints[0]
		if pool, _ := timeouts.Attributes.Value("db.client.connection.pool.name"); timeouts.Value != 1 || pool.AsString() != "main" {
			t.Errorf("timeouts: %+v", timeouts)
		}
		holds := got["poolgate.hold"].Data.(metricdata.Histogram[float64]).DataPoints[0]
		want := make([]uint64, len(holds.Bounds)+1)
		want[0], want[slices.Index(holds.Bounds, 0.5)] = 1, 1
		if !slices.Equal(holds.BucketCounts, want) || holds.Sum != 0.3 {
			t.Errorf("holds: %+v", holds)
		}
	})
}

func Example() {
	gate, err := poolgate.New(poolgate.Config{MaxConns: 20, OnWait: otelgate.TraceWait}) // or pool.Gate()
	if err != nil {
		panic(err)
	}
	// With an exporter: metric.NewPeriodicReader(exporter, metric.WithProducer(...)).
	reader := metric.NewManualReader(metric.WithProducer(otelgate.NewProducer(gate, otelgate.Config{})))
	metric.NewMeterProvider(metric.WithReader(reader))

	var collected metricdata.ResourceMetrics
	err = reader.Collect(context.Background(), &collected)
	fmt.Println(collected.ScopeMetrics[0].Metrics[0].Name, err)
	// Output: db.client.connection.count <nil>
}

func TestAllGivesEachMetricOnceWithAPointForEachPool(t *testing.T) {
	var pools []config.Pool
	for _, name := range []string{"orders", "audit"} {
		gate, err := poolgate.New(poolgate.Config{MaxConns: len(name)})
		if err != nil {
			t.Fatal(err)
		}
		pools = append(pools, config.Pool{Name: name, Gate: gate})
	}
	manager, err := config.ManageAll(config.Options{}, pools...)
	if err != nil {
		t.Fatal(err)
	}
	defer manager.Close()
	scopes, err := otelgate.All(manager).Produce(t.Context())
	if err != nil || len(scopes) != 1 {
		t.Fatalf("got %d scopes: %v", len(scopes), err)
	}
	seen, sizes := map[string]bool{}, map[string]float64{}
	for _, m := range scopes[0].Metrics {
		if data := fmt.Sprint(m.Data); seen[m.Name] || !strings.Contains(data, "orders") || !strings.Contains(data, "audit") {
			t.Errorf("%s is there twice, or lacks a pool: %s", m.Name, data)
		}
		if seen[m.Name] = true; m.Name == "poolgate.max_conns" {
			for _, point := range m.Data.(metricdata.Gauge[float64]).DataPoints {
				pool, _ := point.Attributes.Value("db.client.connection.pool.name")
				sizes[pool.AsString()] = point.Value
			}
		}
	}
	if got := fmt.Sprint(sizes); got != "map[audit:5 orders:6]" {
		t.Errorf("the sizes are %s", got)
	}
}
