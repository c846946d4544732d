package gate

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/poolgate/poolgate/internal/gate/sched"
	"github.com/poolgate/poolgate/internal/gate/tags"
)

func (t *routes) at(now sched.Time, method, path string) *route {
	return t.of(&stay{first: &Visit{Tags: &tags.Tags{Operation: "/"}, Mount: &Mount{Method: method, Path: path}}}, now)
}

func TestPathsAreOneRouteIfOnlyTheirIDsDiffer(t *testing.T) {
	var table routes
	feed := table.at(0, "GET", "/v1/feeds/7/icon")
	for path, same := range map[string]bool{
		"/v1/feeds/1234/icon": true, "/v1/feeds/0b9f4c1e-77aa-4bd2-9c3e-5d1f0a6e8b21/icon": true,
		"/v2/feeds/7/icon": false, "/v1/feeds/7": false, "/v1/feeds/7/entries": false, "/v1/feeds/all/icon": false,
	} {
		if got := table.at(0, "GET", path) == feed; got != same {
			t.Errorf("%s is the same route: got %v", path, got)
		}
	}
	if table.at(0, "PUT", "/v1/feeds/7/icon") == feed {
		t.Error("two methods are one route")
	}
}

func TestClientsCannotGrowTheTableOrPushARouteOutOfIt(t *testing.T) {
	var table routes
	feed, random := table.at(0, "GET", "/v1/feeds"), rand.New(rand.NewPCG(1, 1))
	for range 4 * maxRoutes {
		table.at(0, "GET", fmt.Sprintf("/%c/%c/%c", 'a'+random.IntN(200), 'a'+random.IntN(200), 'a'+random.IntN(200)))
	}
	if len(table.byKey) > maxRoutes || table.at(0, "GET", "/v1/feeds") != feed {
		t.Errorf("the table has %d routes; want at most %d, and the first among them", len(table.byKey), maxRoutes)
	}
	if later := routesLast + 1; table.at(later, "GET", "/v1/new") == table.at(later, "GET", "/v1/newer") {
		t.Error("a full table never has room again")
	}
}
