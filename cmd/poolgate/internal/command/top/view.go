package top

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/poolgate/poolgate/cmd/poolgate/internal/inspect"
	"github.com/poolgate/poolgate/internal/diagnosis"
)

// view is one refresh. Its JSON is a stable format.
type view struct {
	Version  int                `json:"version"`
	Time     time.Time          `json:"time"`
	Took     inspect.Seconds    `json:"took_seconds"`
	Layers   []layer            `json:"layers"`
	Locks    []*inspect.Lock    `json:"locks"`
	Backends []*inspect.Backend `json:"backends"`
	// Holders is the leases for which no backend was found.
	Holders []inspect.Holder `json:"holders"`
	Unseen  []string         `json:"unseen"`
}

// layer is one queue. A rate is nil where it is not counted, or not yet.
type layer struct {
	Kind        string   `json:"kind"`
	Name        string   `json:"name"`
	Admitted    *float64 `json:"admitted_per_second"`
	Running     int      `json:"running"`
	Waiting     int      `json:"waiting"`
	Refused     *float64 `json:"refused_per_second"`
	Connections int      `json:"connections"`
	Limit       int      `json:"limit"`
	Note        string   `json:"note,omitempty"`
}

const instanceKind = "poolgate"

func (l layer) refused() float64 {
	if l.Refused == nil {
		return 0
	}
	return *l.Refused
}

func newView(w inspect.Window) *view {
	s := w.Last()
	v := &view{
		Version: inspect.FormatVersion, Layers: []layer{}, Holders: []inspect.Holder{}, Unseen: append([]string{}, s.Unseen...),
		Locks: append([]*inspect.Lock{}, s.Locks()...), Backends: append([]*inspect.Backend{}, s.Backends()...),
	}
	for _, i := range s.Instances {
		v.Layers = append(v.Layers, instanceLayer(i))
	}
	slices.SortStableFunc(v.Layers, func(a, b layer) int {
		return cmp.Or(cmp.Compare(b.refused(), a.refused()), cmp.Compare(b.Waiting, a.Waiting))
	})
	for _, p := range s.Poolers {
		v.Layers = append(v.Layers, poolerLayers(w, p)...)
	}
	if s.Server != nil {
		v.Layers = append(v.Layers, serverLayer(w, s.Server))
	}
	// The waiters are in the lock tree already, so they follow other busy backends.
	rank := func(b *inspect.Backend) int {
		return max(0, slices.Index([]inspect.State{"", inspect.Locked, inspect.Hidden, inspect.Idle}, b.State))
	}
	slices.SortFunc(v.Backends, func(a, b *inspect.Backend) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(b.InState, a.InState), cmp.Compare(a.ID, b.ID))
	})
	v.addUntied(s)
	return v
}

func (v *view) addUntied(s *inspect.Snapshot) {
	type lease struct {
		instance string
		backend  uint64
	}
	tied := map[lease]bool{}
	for _, b := range v.Backends {
		if b.Holder != nil {
			tied[lease{b.Holder.Instance, b.Holder.Backend}] = true
		}
	}
	for _, i := range s.Instances {
		for _, h := range i.Holders {
			if !tied[lease{i.Name(), h.Backend}] {
				v.Holders = append(v.Holders, inspect.Holder{Instance: i.Name(), Holder: h})
			}
		}
	}
	slices.SortStableFunc(v.Holders, func(a, b inspect.Holder) int { return cmp.Compare(b.Age, a.Age) })
}

func instanceLayer(i *inspect.Instance) layer {
	l := layer{
		Kind: instanceKind, Name: i.Name(), Admitted: new(i.Recent.Admitted), Running: i.Running, Waiting: i.Waiting,
		Refused: new(i.Recent.Refused.Sum()), Connections: i.Conns.Open, Limit: i.MaxConns,
	}
	if i.Bottleneck.Kind != diagnosis.None {
		l.Note = i.Bottleneck.Sentence
	}
	return l
}

// poolerLayers has a layer for each database, since transactions are not counted by user.
func poolerLayers(w inspect.Window, p *inspect.Pooler) (layers []layer) {
	index, longest := map[string]int{}, map[string]inspect.Seconds{}
	for _, pool := range p.Pools {
		if _, ok := index[pool.Database]; !ok {
			index[pool.Database] = len(layers)
			layers = append(layers, layer{Kind: "PgBouncer", Name: p.Addr + "/" + pool.Database})
		}
		l := &layers[index[pool.Database]]
		l.Running, l.Waiting, l.Connections, l.Limit = l.Running+pool.Running, l.Waiting+pool.Waiting, l.Connections+pool.Servers, l.Limit+pool.Size
		if rate, known := w.Transactions(p.Addr, pool.Database); known {
			l.Admitted = &rate
		}
		longest[pool.Database] = max(longest[pool.Database], pool.LongestWait)
		if l.Note = pool.Mode + " mode"; pool.Paused {
			l.Note += ", paused"
		}
		if l.Waiting > 0 {
			l.Note += fmt.Sprint(", longest wait ", longest[pool.Database])
		}
	}
	if len(layers) == 0 {
		layers = append(layers, layer{Kind: "PgBouncer", Name: p.Addr, Note: "no pool in use"})
	}
	return layers
}

func serverLayer(w inspect.Window, s *inspect.Server) layer {
	l := layer{
		Kind: s.Product, Name: s.Addr, Running: s.Count(inspect.Running) - s.UnreadWaits, Waiting: s.Waiting(),
		Connections: s.Connections, Limit: s.Slots(), Note: fmt.Sprint(s.Count(inspect.IdleInTx, inspect.Aborted), " idle in tx"),
	}
	if rates, seconds := w.Rates(); seconds > 0 {
		l.Note += ", " + inspect.Rate(rates.Connects) + " connects/s"
		if l.Admitted = &rates.Completed; s.IsPostgres() {
			rates.Completed += rates.Rollbacks
		} else {
			l.Refused = &rates.Refused
		}
	}
	return l
}
