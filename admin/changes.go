package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
	"github.com/poolgate/poolgate/internal/control/strictyaml"
	"github.com/poolgate/poolgate/internal/gate"
)

// storeTimeout limits a change that goes through a fleet's store.
const storeTimeout = 10 * time.Second

// change makes a route of a function that takes a request's body.
func change[Request any](do func(*poolAPI, call, Request) (adminapi.Change, error)) func(*poolAPI, call) {
	return func(h *poolAPI, c call) {
		// This guards against request forgery: an HTML form cannot send this type, and
		// another site's script needs a CORS preflight, which is never granted.
		if kind, _, _ := mime.ParseMediaType(c.r.Header.Get("Content-Type")); kind != "application/json" {
			c.fail(http.StatusUnsupportedMediaType, "want Content-Type: application/json")
			return
		}
		ctx, cancel := context.WithTimeout(c.r.Context(), storeTimeout)
		defer cancel()
		c.r = c.r.WithContext(ctx)

		var result adminapi.Change
		request, err := decode[Request](c)
		if err == nil {
			result, err = do(h, c, request)
		}
		_, tooLarge := errors.AsType[*http.MaxBytesError](err)
		switch {
		case err == nil:
			result.Instance, result.Pool = h.instance, h.manager.Pool()
			reply(c, http.StatusOK, result)
		case tooLarge:
			c.fail(http.StatusRequestEntityTooLarge, fmt.Sprintf("the body is larger than the limit of %d MiB", adminapi.MaxRequestSize>>20))
		case errors.Is(err, config.ErrNotFound):
			c.fail(http.StatusNotFound, err.Error())
		case errors.Is(err, config.ErrStore):
			c.fail(http.StatusBadGateway, err.Error())
		default:
			c.fail(http.StatusBadRequest, err.Error())
		}
	}
}

func decode[Request any](c call) (request Request, err error) {
	decoder := json.NewDecoder(http.MaxBytesReader(c.w, c.r.Body, adminapi.MaxRequestSize))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil {
		return request, plainly(err)
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return request, errors.New("reading the body: want one JSON object and nothing after it")
	}
	return request, nil
}

// author prefers the user named by Config.Authorize to the one in the body.
func (c call) author(claimed config.Author) config.Author {
	return config.Author{Owner: cmp.Or(c.user, claimed.Owner), Reason: claimed.Reason}
}

func (h *poolAPI) override(c call, r adminapi.OverrideRequest) (adminapi.Change, error) {
	if r.For <= 0 {
		return adminapi.Change{}, errors.New("an override needs for_seconds, after which it reverts")
	}
	o := config.Override{
		ID: r.ID, Kind: r.Kind, Target: r.Target, Conns: r.Conns, LimitSeconds: float64(r.Limit),
		Author: c.author(r.Author), Expires: time.Now().Add(r.For.Duration()),
	}
	err := h.checkResize(c.r.Context(), o)
	if err != nil {
		return adminapi.Change{}, err
	}
	if r.Publish {
		o, err = h.manager.Publish(c.r.Context(), o)
	} else {
		o, err = h.manager.Override(o)
	}
	if err != nil {
		return adminapi.Change{}, err
	}
	return adminapi.Change{ID: o.ID, Warning: warnings(h.scope(c, r.Publish), h.warning(o), h.capWarning(o))}, nil
}

func warnings(all ...string) string {
	return strings.Join(slices.DeleteFunc(all, func(w string) bool { return w == "" }), "; ")
}

// scope warns a caller who named none of several pools.
func (h *poolAPI) scope(c call, published bool) string {
	switch {
	case c.pool != "" || len(h.names) == 1:
		return ""
	case published: // the other pools may be in that fleet too
		return "it applies to the fleet of the pool " + h.names[0]
	}
	return fmt.Sprintf("it applies to the pool %s, and not to %s", h.names[0], strings.Join(h.names[1:], " or "))
}

// warning says why o may not do what its owner expects.
func (h *poolAPI) warning(o config.Override) string {
	g := h.manager.Gate()
	if size := (*gate.Gate)(g).Load().MaxConns; o.Kind == config.Resize && size < o.Conns {
		return fmt.Sprintf("the pool stays at %d, its share of the fleet's budget", size)
	}
	if !slices.Contains([]config.Kind{config.BlockOperation, config.CapOperation, config.LimitWait, config.LimitStatement}, o.Kind) {
		return ""
	}
	return h.unknownOperation(o.Target)
}

// unknownOperation warns of a name that no operation has had.
func (h *poolAPI) unknownOperation(name string) string {
	var names []string
	for _, op := range h.manager.Gate().Stats().Operations {
		function, _, _ := strings.Cut(op.Site, " ")
		target, _, _ := strings.Cut(name, " (") // it may have a file and line
		if op.Name == name || op.Name == path.Base(target) || path.Base(function) == path.Base(target) {
			return ""
		}
		names = append(names, op.Name)
	}
	warning := fmt.Sprintf("no operation named %q has run here yet", name)
	if near := strictyaml.Nearest(name, names); near != "" {
		warning += fmt.Sprintf("; did you mean %q?", near)
	}
	return warning
}

func (h *poolAPI) cancel(c call, r adminapi.CancelRequest) (adminapi.Change, error) {
	done, err := h.manager.Cancel(r.Operation, c.author(r.Author))
	if err != nil {
		return adminapi.Change{}, err
	}
	notes := []string{h.scope(c, false)}
	if done == (config.Cancellation{}) {
		notes = append(notes, cmp.Or(h.unknownOperation(r.Operation), "no call of that operation holds a connection now"))
	}
	if done.Committing > 0 {
		notes = append(notes, fmt.Sprintf("%d left to finish a COMMIT", done.Committing))
	}
	if done.Unstoppable > 0 {
		notes = append(notes, fmt.Sprintf("%d cannot be interrupted", done.Unstoppable))
	}
	return adminapi.Change{Cancelled: done.Stopped, Warning: warnings(notes...)}, nil
}

func (h *poolAPI) clear(c call, r adminapi.ClearRequest) (adminapi.Change, error) {
	return adminapi.Change{ID: r.ID}, h.manager.Clear(c.r.Context(), r.ID, c.author(r.Author))
}

func (h *poolAPI) enterPhase(c call, r adminapi.PhaseRequest) (adminapi.Change, error) {
	return h.version(h.manager.EnterPhase(r.Phase, r.For.Duration(), c.author(r.Author)))
}

func (h *poolAPI) apply(c call, r adminapi.ConfigRequest) (adminapi.Change, error) {
	if r.Trial != 0 {
		return h.version(h.manager.Try([]byte(r.Text), r.Trial.Duration(), c.author(r.Author)))
	}
	return h.version(h.manager.Apply([]byte(r.Text), c.author(r.Author)))
}

func (h *poolAPI) rollback(c call, r adminapi.RollbackRequest) (adminapi.Change, error) {
	return h.version(h.manager.Rollback(r.Version, c.author(r.Author)))
}

func (h *poolAPI) endTrial(c call, by config.Author) (adminapi.Change, error) {
	return h.version(h.manager.EndTrial(c.author(by)))
}

func (h *poolAPI) reload(c call, by config.Author) (adminapi.Change, error) {
	return h.version(h.manager.Reload(c.author(by)))
}

func (h *poolAPI) version(err error) (adminapi.Change, error) {
	status := h.manager.Status()
	if status.Trial != nil {
		return adminapi.Change{ID: status.Trial.ID}, err
	}
	return adminapi.Change{ID: status.Version.ID}, err
}
