package admin

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/gate"
)

const (
	operationsListed = 50
	holdersListed    = 200
	labelShown       = 200 // characters
)

func (h *poolAPI) serveStatus(c call) {
	gate, then := h.manager.Gate(), h.sampler.windowStart()
	stats, cfg, now := gate.Stats(), gate.Config(), time.Now()
	window, conns := now.Sub(then.at), stats.Conns
	s := adminapi.Status{
		Instance: h.instance, Pool: h.manager.Pool(), Pools: h.names, Now: now, Started: h.sampler.started, CanChange: c.access == Full, User: c.user,
		Mode: stats.Mode, MaxConns: stats.MaxConns, Limit: stats.Limit, Demand: stats.Demand,
		RecommendedConns: stats.RecommendedConns, Draining: stats.Draining, RetriesFrozen: cfg.RetriesFrozen,
		Conns: adminapi.Conns{
			Open: conns.Open, Idle: conns.Idle, Connecting: conns.Connecting, Stopping: conns.Stopping,
			Control: conns.Control, Hijacked: conns.Hijacked, WrittenOff: conns.WrittenOff,
			Dials: conns.Dials, DialErrors: conns.DialErrors, Breaker: conns.Breaker, LastDialError: conns.LastDialError,
		},
		Window: adminapi.SecondsOf(window), Usage: usageSince(&stats.Usage, &then.all, window),
		Classes: classes(gate, &stats, cfg, then, window), Operations: operations(&stats, cfg, then, window),
		Config: h.manager.Status(), Fleet: h.manager.FleetStatus(), Unmatched: append([]poolgate.Rule{}, stats.Unmatched...),
	}
	for _, bound := range adminapi.WaitBounds {
		s.WaitBuckets = append(s.WaitBuckets, stats.Wait.AtMost(bound))
	}
	s.WaitBuckets = append(s.WaitBuckets, stats.Wait.Count)
	s.Holders, s.Leaks = holders(gate.Holders())
	s.Bottleneck = diagnose(&s)
	reply(c, http.StatusOK, s)
}

func classes(g *poolgate.Gate, stats *poolgate.Stats, cfg poolgate.Config, then *sample, window time.Duration) []adminapi.Class {
	var all []adminapi.Class
	for name, c := range stats.Classes {
		before := then.classes[name].Usage
		all = append(all, adminapi.Class{
			Name: name, Priority: (*gate.Gate)(g).Class(string(name)).Priority, Reserve: cfg.Classes[name].Reserve, MaxConns: cfg.Classes[name].MaxConns,
			Paused: c.Paused, Shedding: c.Shedding, Usage: usageSince(&c.Usage, &before, window),
		})
	}
	slices.SortFunc(all, func(a, b adminapi.Class) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Name, b.Name))
	})
	return all
}

// held estimates the connections that some work holds. A lease's time is recorded
// only when it ends, so for slow work it uses the number held now.
func held(u *adminapi.Usage) float64 {
	if u.Recent.Goodput >= float64(u.Running) {
		return u.Recent.Busy
	}
	return float64(u.Running)
}

func operations(stats *poolgate.Stats, cfg poolgate.Config, then *sample, window time.Duration) []adminapi.Operation {
	all := make([]adminapi.Operation, len(stats.Operations))
	for i := range stats.Operations {
		op := &stats.Operations[i]
		rule := cfg.Operations[op.Name]
		all[i] = adminapi.Operation{
			Name: op.Name, Class: op.Class, Site: op.Site,
			MaxConns: rule.MaxConns, Blocked: rule.Blocked, MaxWait: adminapi.SecondsOf(rule.MaxWait), MaxStatement: adminapi.SecondsOf(rule.MaxStatement),
			Usage: ratesSince(&op.Usage, then.operations[operationKey{op.Name, op.Class}], window),
		}
	}
	// Work that only waits or is refused still ranks above work that is idle.
	weight := func(op *adminapi.Operation) float64 {
		return held(&op.Usage) + min(1, float64(op.Waiting)+op.Recent.Refused.Sum())
	}
	slices.SortStableFunc(all, func(a, b adminapi.Operation) int { return cmp.Compare(weight(&b), weight(&a)) })
	return all[:min(len(all), operationsListed)]
}

func holders(live []poolgate.Holder) (listed []adminapi.Holder, leaks int) {
	var leaked, others []poolgate.Holder
	for _, h := range live {
		if h.Leaked {
			leaked = append(leaked, h)
		} else {
			others = append(others, h)
		}
	}
	listed = make([]adminapi.Holder, min(len(live), holdersListed))
	for i, h := range slices.Concat(leaked, others)[:len(listed)] {
		listed[i] = adminapi.Holder{
			Site: h.Site, Operation: h.Operation, Class: h.Class, Tenant: h.Tenant, Labels: map[string]string{},
			State: h.State, Age: adminapi.SecondsOf(h.Age), Leaked: h.Leaked,
			Backend: h.Backend.ID, ClientAddr: h.Backend.ClientAddr,
			Statement: h.Statement, Lock: h.Lock, Unseen: h.Unseen,
		}
		if b := h.Blocker; b != nil {
			listed[i].Blocker = &adminapi.Blocker{
				ID: b.ID, User: b.User, Application: b.Application, State: b.State, TxAge: adminapi.SecondsOf(b.TxAge),
				Operation: b.Operation, Site: b.Site,
			}
		}
		for _, label := range h.Labels {
			listed[i].Labels[label.Key] = fmt.Sprintf("%.*s", labelShown, resolved(label.Value))
		}
	}
	return listed, len(leaked)
}

// resolved honours a LogValuer that hides a secret, also inside a group.
func resolved(v slog.Value) slog.Value {
	if v = v.Resolve(); v.Kind() != slog.KindGroup {
		return v
	}
	attrs := slices.Clone(v.Group())
	for i := range attrs {
		attrs[i].Value = resolved(attrs[i].Value)
	}
	return slog.GroupValue(attrs...)
}

func (h *poolAPI) serveHistory(c call) {
	var after time.Time
	if text := c.r.URL.Query().Get("after"); text != "" && after.UnmarshalText([]byte(text)) != nil {
		c.fail(http.StatusBadRequest, "after wants a time such as 2024-05-21T09:30:00Z")
		return
	}
	reply(c, http.StatusOK, h.sampler.pointsAfter(after))
}

func (h *poolAPI) serveReport(c call) {
	stats := h.manager.Gate().Stats()
	report := adminapi.Report{
		Mode: stats.Mode, Admitted: stats.Admitted, WouldRefuse: sumsOf(&stats.Usage).WouldRefuse, Operations: []adminapi.ReportLine{},
	}
	for i := range stats.Operations {
		if op := &stats.Operations[i]; len(op.WouldRefuse) > 0 {
			report.Operations = append(report.Operations, adminapi.ReportLine{
				Name: op.Name, Class: op.Class, Admitted: op.Admitted, WouldRefuse: op.WouldRefuse, Failed: op.Expired + op.Abandoned,
			})
		}
	}
	slices.SortStableFunc(report.Operations, func(a, b adminapi.ReportLine) int {
		return cmp.Compare(b.WouldRefuse.Sum(), a.WouldRefuse.Sum())
	})
	reply(c, http.StatusOK, report)
}

func (h *poolAPI) serveConfig(c call) {
	id := cmp.Or(c.r.URL.Query().Get("version"), h.manager.Status().Version.ID)
	text, err := h.manager.Text(id)
	if err != nil {
		c.fail(http.StatusNotFound, err.Error())
		return
	}
	reply(c, http.StatusOK, adminapi.Config{Version: id, Text: text, Settings: h.manager.Settings()})
}
