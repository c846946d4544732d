package inbound

import (
	"strings"

	engine "github.com/poolgate/poolgate/internal/gate"
)

// name gives c its operation, and says where to look for a better one if that is only a mount.
func (c *call) name(w *Work, r *Request) {
	inherited := c.tags.Operation
	switch e := c.earlier; {
	case w.Operation != "":
		c.tags.Operation = w.Operation
		return
	case e != nil && e.visit.Mount != nil && inherited == e.tags.Operation:
		if r.Route != "" && r.Route != e.mount.Entered {
			c.tags.Operation = join(inherited, strings.Count(e.mount.Path, "/")-strings.Count(r.Path, "/"), r.Route)
		}
	case inherited != "":
		return
	default:
		c.tags.Operation = r.Route
	}
	if r.Path != "" && engine.IsMount(c.tags.Operation) {
		c.mount = engine.Mount{Method: r.Method, Path: r.Path, Entered: r.Route, Pattern: r.Pattern}
		c.visit.Mount = &c.mount
	}
}

// join gives a route back the segments of its mount that were stripped from the path.
func join(mount string, stripped int, route string) string {
	segments, at := strings.Split(mount, "/"), strings.Index(route, "/")
	if stripped <= 0 || stripped >= len(segments)-1 || at < 0 {
		return route
	}
	return route[:at] + "/" + strings.Join(segments[1:1+stripped], "/") + route[at:]
}
