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
	"github.com/poolgate/poolgate/internal/diagnosis"
	"github.com/poolgate/poolgate/internal/gate"
)

const (
	operationsListed = 50
	holdersListed    = 200
	labelShown       = 200 // characters
)

// serveStatus takes all that the headline may quote from the snapshot behind the headline.
func (h *poolAPI) serveStatus(c call) {
	g, then := h.manager.Gate(), h.sampler.windowStart()
	vitals := (*gate.Gate)(g).Vitals()
	stats, cfg := g.Stats(), g.Config()
	conns, recent := stats.Conns, activityOf(vitals)
	s := adminapi.Status{
		Instance: h.instance, Pool: h.manager.Pool(), Pools: h.names, Now: time.Now(), Started: h.sampler.started, CanChange: c.access == Full, User: c.user,
		Mode: stats.Mode, MaxConns: vitals.MaxConns, Limit: vitals.Limit, Demand: vitals.Demand,
		RecommendedConns: vitals.RecommendedConns, Draining: vitals.Draining, RetriesFrozen: cfg.RetriesFrozen,
		Conns: adminapi.Conns{
			Open: conns.Open, Idle: conns.Idle, Connecting: conns.Connecting, Stopping: conns.Stopping,
			Control: conns.Control, Hijacked: conns.Hijacked, WrittenOff: conns.WrittenOff,
			Dials: conns.Dials, DialErrors: conns.DialErrors, Breaker: conns.Breaker, LastDialError: conns.LastDialError,
		},
		Window: adminapi.SecondsOf(vitals.Window), Usage: withQuantiles(recent.all.usage(&stats.Usage, vitals.Window), &stats.Usage, &then.all),
		Classes: classes(g, &stats, cfg, then, recent), Operations: operations(&stats, cfg, recent), Leaks: recent.leaks,
		Config: h.manager.Status(), Fleet: h.manager.FleetStatus(), Unmatched: append([]poolgate.Rule{}, stats.Unmatched...),
	}
	for _, bound := range adminapi.WaitBounds {
		s.WaitBuckets = append(s.WaitBuckets, stats.Wait.AtMost(bound))
	}
	s.WaitBuckets = append(s.WaitBuckets, stats.Wait.Count)
	s.Holders = holders(g.Holders())
	s.Bottleneck = diagnosis.Of(vitals)
	reply(c, http.StatusOK, s)
}

func classes(g *poolgate.Gate, stats *poolgate.Stats, cfg poolgate.Config, then *sample, recent *activities) []adminapi.Class {
	var all []adminapi.Class
	for name, c := range stats.Classes {
		before := then.classes[name].Usage
		all = append(all, adminapi.Class{
			Name: name, Priority: (*gate.Gate)(g).Class(string(name)).Priority, Reserve: cfg.Classes[name].Reserve, MaxConns: cfg.Classes[name].MaxConns,
			Paused: c.Paused, Shedding: c.Shedding, Usage: withQuantiles(recent.classes[name].usage(&c.Usage, recent.window), &c.Usage, &before),
		})
	}
	slices.SortFunc(all, func(a, b adminapi.Class) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Name, b.Name))
	})
	return all
}

func operations(stats *poolgate.Stats, cfg poolgate.Config, recent *activities) []adminapi.Operation {
	weights := make(map[operationKey]float64, len(recent.operations))
	all := make([]adminapi.Operation, len(stats.Operations))
	for i := range stats.Operations {
		op := &stats.Operations[i]
		key, rule := operationKey{op.Name, op.Class}, cfg.Operations[op.Name]
		did := recent.operations[key]
		all[i] = adminapi.Operation{
			Name: op.Name, Class: op.Class, Site: op.Site,
			MaxConns: rule.MaxConns, Blocked: rule.Blocked, MaxWait: adminapi.SecondsOf(rule.MaxWait), MaxStatement: adminapi.SecondsOf(rule.MaxStatement),
			Usage: did.usage(&op.Usage, recent.window),
		}
		// Work that only waits or is refused still ranks above work that is idle.
		weights[key] = diagnosis.Held(did.running, &did.counts, recent.window) + min(1, float64(did.waiting)+all[i].Recent.Refused.Sum())
	}
	slices.SortStableFunc(all, func(a, b adminapi.Operation) int {
		return cmp.Compare(weights[operationKey{b.Name, b.Class}], weights[operationKey{a.Name, a.Class}])
	})
	return all[:min(len(all), operationsListed)]
}

func holders(live []poolgate.Holder) []adminapi.Holder {
	var leaked, others []poolgate.Holder
	for _, h := range live {
		if h.Leaked {
			leaked = append(leaked, h)
		} else {
			others = append(others, h)
		}
	}
	listed := make([]adminapi.Holder, min(len(live), holdersListed))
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
	return listed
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
		Mode: stats.Mode, Admitted: stats.Admitted, WouldRefuse: totalOf(&stats.Usage).WouldRefuse, Operations: []adminapi.ReportLine{},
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
