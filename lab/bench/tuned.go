package main

import (
	"context"
	"math"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/poolgate/poolgate/lab/load"
	"github.com/poolgate/poolgate/lab/scenario"
)

// The rivals in this file are set up as an expert would, who knows the
// scenario's load as it is at the start, before any trouble.

// withTimeout has the server stop a statement after five times the longest
// usual hold, and no sooner than 50 ms.
var withTimeout = load.Contender{Name: "statement_timeout", Open: func(ctx context.Context, db *load.Database, s scenario.Scenario) (load.Pool, error) {
	timeout := 50 * time.Millisecond
	for _, st := range s.Streams {
		if st.Workers > 0 || st.Rate.At(0) > 0 {
			timeout = max(timeout, 5*st.Hold.At(0))
		}
	}
	return db.OpenWithTimeout(ctx, s.Pool, timeout)
}}

// sitePool has a semaphore for each call site.
type sitePool struct {
	load.Pool
	sites map[int]load.Pool
}

func (p sitePool) Query(ctx context.Context, st load.Statement) (float64, error) {
	return p.sites[st.Site].Query(ctx, st)
}

func withSiteSemaphores(pool load.Pool, s scenario.Scenario) (load.Pool, error) {
	p := sitePool{pool, map[int]load.Pool{}}
	for site, n := range sitePermits(s) {
		p.sites[site] = &semaphorePool{pool, semaphore.NewWeighted(int64(n)), 100 * time.Millisecond}
	}
	return p, nil
}

// sitePermits gives each call site the connections that it uses on average, and
// three standard deviations more. Workers get what the other sites leave.
func sitePermits(s scenario.Scenario) map[int]int {
	const lookupHold = time.Millisecond
	use := map[int]float64{}
	for _, st := range s.Streams {
		rate, sites := st.Rate.At(0)/float64(max(s.Instances, 1)), max(st.Sites, 1)
		for i := range sites {
			use[st.Site+i] += rate * st.Hold.At(0).Seconds() * float64(max(st.Statements, 1)) / float64(sites)
		}
		if st.Lookup {
			use[load.LookupSite] += rate * lookupHold.Seconds()
		}
	}
	permits, left := map[int]int{}, s.Pool
	for site, mean := range use {
		n := int(math.Ceil(mean + 3*math.Sqrt(mean)))
		permits[site], left = min(max(n, 1), s.Pool), left-n
	}
	for _, st := range s.Streams {
		if st.Workers > 0 {
			permits[st.Site] = min(permits[st.Site]+max(left-1, 0), s.Pool)
		}
	}
	return permits
}

// withHandLimit holds an instance to the scenario's limit. It sheds the excess,
// since a small plain pool would collapse under its own queue.
func withHandLimit(pool load.Pool, s scenario.Scenario) (load.Pool, error) {
	return &semaphorePool{pool, semaphore.NewWeighted(int64(min(s.HandLimit, s.Pool))), 10 * time.Millisecond}, nil
}
