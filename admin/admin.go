// Package admin serves the JSON API and live page of a process's pools. Mount the
// handler at any path, on a port that the gate's own middleware does not cover.
//
// It uses no pooled connection, so it answers while the pool is full. It
// tells nothing to a caller without a token or the authorizer's consent.
package admin

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/gate"
)

// Access is what a caller may do.
type Access int

// The levels of access.
const (
	Denied   Access = iota
	ReadOnly        // may look
	Full            // may also change the policy
)

// Config says who may use a [Handler]. It needs a token or an authorizer.
type Config struct {
	// Token gives [Full] access and ReadToken [ReadOnly] access, to a caller that
	// sends "Authorization: Bearer" and the token. Each has at least 16
	// characters, or is empty to be unused.
	Token, ReadToken string
	// Authorize decides on callers that sent neither token. The user that it
	// names, if any, is the owner of that caller's changes.
	Authorize func(*http.Request) (access Access, user string)
	// Instance is the name that replies give. Empty means the host's name.
	Instance string
}

const shortestToken = 16

// Handler is an http.Handler for the pools of one config file.
type Handler struct {
	manager     *config.Manager
	pools       map[string]*poolAPI
	cfg         Config
	crossOrigin http.CrossOriginProtection
}

// poolAPI answers the calls about one pool.
type poolAPI struct {
	manager  *config.Manager
	sampler  *sampler
	instance string
	names    []string // of all the handler's pools, first the one that needs no naming
}

// New returns a handler for the pools of [config.Manager.All]. A call that names
// none is about m's own. From now until Close it samples each gate once a second,
// so that the page opens on five minutes of history.
func New(m *config.Manager, cfg Config) (*Handler, error) {
	// A token read from a file often ends in a newline.
	cfg.Token, cfg.ReadToken = strings.TrimSpace(cfg.Token), strings.TrimSpace(cfg.ReadToken)
	short := func(token string) bool { return token != "" && len(token) < shortestToken }
	switch {
	case cfg.Token == "" && cfg.ReadToken == "" && cfg.Authorize == nil:
		return nil, errors.New("admin: Config has no Token, ReadToken or Authorize, so nobody could use the handler")
	case short(cfg.Token) || short(cfg.ReadToken):
		return nil, fmt.Errorf("admin: a token is too short; want at least %d characters, such as from `openssl rand -hex 16`", shortestToken)
	case cfg.Token != "" && cfg.Token == cfg.ReadToken:
		return nil, errors.New("admin: Config.ReadToken is the same as Config.Token, so it would not be read-only")
	}
	host, _ := os.Hostname() // without one, replies name no instance
	names := []string{m.Pool()}
	for _, other := range m.All() {
		if other != m {
			names = append(names, other.Pool())
		}
	}
	h := &Handler{manager: m, cfg: cfg, pools: map[string]*poolAPI{}}
	for _, m := range m.All() {
		if m != h.manager {
			(*gate.Gate)(m.Gate()).SetPoolName(m.Pool())
		}
		h.pools[m.Pool()] = &poolAPI{manager: m, sampler: startSampler(m.Gate()), instance: cmp.Or(cfg.Instance, host), names: names}
	}
	return h, nil
}

// Close stops the sampling. It does not close the manager.
func (h *Handler) Close() {
	for _, pool := range h.pools {
		pool.sampler.close()
	}
}

// call is a request and who made it.
type call struct {
	w      http.ResponseWriter
	r      *http.Request
	access Access
	user   string
	pool   string // as the caller named it, if at all
}

var routes = map[string]func(*poolAPI, call){
	"GET status":             (*poolAPI).serveStatus,
	"GET history":            (*poolAPI).serveHistory,
	"GET report":             (*poolAPI).serveReport,
	"GET config":             (*poolAPI).serveConfig,
	"POST overrides":         change((*poolAPI).override),
	"POST overrides/clear":   change((*poolAPI).clear),
	"POST operations/cancel": change((*poolAPI).cancel),
	"POST phase":             warnOfGrowth((*poolAPI).enterPhase),
	"POST config":            warnOfGrowth((*poolAPI).apply),
	"POST config/rollback":   warnOfGrowth((*poolAPI).rollback),
	"POST config/end-trial":  change((*poolAPI).endTrial),
	"POST config/reload":     warnOfGrowth((*poolAPI).reload),
}

// ServeHTTP serves the API beneath any path that has /api/v1/ in it, and the
// page at every other.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set(adminapi.Header, "1")
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Content-Security-Policy", page().policy)

	c := call{w: w, r: r}
	if c.access, c.user = h.authorize(r); c.access != ReadOnly && c.access != Full {
		c.access = Denied
		header.Set("WWW-Authenticate", `Bearer realm="poolgate"`)
	}
	route := routeOf(r.URL.Path)
	if rest, ok := strings.CutPrefix(route, adminapi.PoolPrefix); ok && strings.Index(rest, "/") > 0 {
		c.pool, route, _ = strings.Cut(rest, "/")
	}
	manager, poolErr := h.manager.Of(cmp.Or(c.pool, h.manager.Pool()))
	serve := routes[r.Method+" "+route]
	switch {
	case route == "" && r.Method == http.MethodGet:
		servePage(c)
	case c.access == Denied:
		c.fail(http.StatusUnauthorized, "the token is missing or wrong")
	case serve == nil && (routes["GET "+route] != nil || routes["POST "+route] != nil):
		c.fail(http.StatusMethodNotAllowed, "that call does not take this method")
	case serve == nil:
		c.fail(http.StatusNotFound, "no such call")
	case r.Method != http.MethodGet && c.access != Full:
		c.fail(http.StatusForbidden, "this access is read-only")
	case h.crossOrigin.Check(r) != nil:
		c.fail(http.StatusForbidden, "another site may not make changes")
	case poolErr != nil: // not 404, which a client that clears an override takes for success
		c.fail(http.StatusBadRequest, poolErr.Error())
	default:
		pool := h.pools[manager.Pool()]
		header.Set(adminapi.PoolsHeader, strings.Join(pool.names, ","))
		serve(pool, c)
	}
}

// routeOf allows for a mount point that has been stripped with its last slash,
// or that has the API's prefix in it.
func routeOf(path string) string {
	path = "/" + path
	if at := strings.LastIndex(path, adminapi.Prefix); at >= 0 {
		route := path[at+len(adminapi.Prefix):]
		if !strings.HasSuffix(route, "/") {
			return route
		}
	}
	return ""
}

func (h *Handler) authorize(r *http.Request) (Access, string) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	// Comparing hashes hides the tokens' lengths too.
	sent := sha256.Sum256([]byte(strings.TrimSpace(token)))
	matches := func(want string) bool {
		sum := sha256.Sum256([]byte(want))
		return subtle.ConstantTimeCompare(sent[:], sum[:]) == 1 && want != "" && strings.EqualFold(scheme, "Bearer")
	}
	switch {
	case matches(h.cfg.Token):
		return Full, ""
	case matches(h.cfg.ReadToken):
		return ReadOnly, ""
	case h.cfg.Authorize != nil:
		return h.cfg.Authorize(r)
	}
	return Denied, ""
}

func reply[T any](c call, status int, body T) {
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	_ = json.NewEncoder(c.w).Encode(body) // it fails only if the client has left
}

func (c call) fail(status int, message string) { reply(c, status, adminapi.Error{Message: message}) }
