// Package adminclient calls the admin handler of one instance or many.
//
// Text in a reply comes from the instance and its users. Pass it through
// [Printable] before it reaches a terminal.
package adminclient

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/poolgate/poolgate/config"
	"github.com/poolgate/poolgate/internal/control/adminapi"
)

const maxReplySize = 16 << 20

// Client talks to one instance. An error that the instance gave is an [*adminapi.Error].
type Client struct {
	// Name says which instance it is: its host and port, and its path if that
	// alone tells it from another.
	Name string

	// pools is what the instance last said that it has.
	pools atomic.Pointer[[]string]

	pool  string // empty for the main one
	base  *url.URL
	token string
	http  *http.Client
}

// Status returns the instance's present state.
func (c *Client) Status(ctx context.Context) (adminapi.Status, error) {
	return call[adminapi.Status](ctx, c, http.MethodGet, "status", nil, nil)
}

// Report returns what observe mode would have refused.
func (c *Client) Report(ctx context.Context) (adminapi.Report, error) {
	return call[adminapi.Report](ctx, c, http.MethodGet, "report", nil, nil)
}

// Config returns the text of a version, by default the one in force.
func (c *Client) Config(ctx context.Context, version string) (adminapi.Config, error) {
	return call[adminapi.Config](ctx, c, http.MethodGet, "config", url.Values{"version": {version}}, nil)
}

// Call makes one change on an instance. Pass it to [Each].
type Call = func(*Client, context.Context) (adminapi.Change, error)

// Override sets an override.
func Override(r adminapi.OverrideRequest) Call { return post("overrides", r) }

// Clear ends an override. If the instance has none such, the change has no ID.
func Clear(r adminapi.ClearRequest) Call {
	return func(c *Client, ctx context.Context) (adminapi.Change, error) {
		change, err := post("overrides/clear", r)(c, ctx)
		if refusal, ok := errors.AsType[*adminapi.Error](err); ok && refusal.Status == http.StatusNotFound {
			err = nil // it never had it, it has expired, or the fleet has withdrawn it
		}
		return change, err
	}
}

// Cancel takes back the connections that an operation holds.
func Cancel(r adminapi.CancelRequest) Call { return post("operations/cancel", r) }

// EnterPhase switches the phase.
func EnterPhase(r adminapi.PhaseRequest) Call { return post("phase", r) }

// Apply puts a config in force, or on trial.
func Apply(r adminapi.ConfigRequest) Call { return post("config", r) }

// Rollback returns to an earlier version.
func Rollback(r adminapi.RollbackRequest) Call { return post("config/rollback", r) }

// EndTrial rolls back the version on trial, if there is one.
func EndTrial(by config.Author) Call { return post("config/end-trial", by) }

// Reload returns to the instance's file.
func Reload(by config.Author) Call { return post("config/reload", by) }

func post[Request any](path string, request Request) Call {
	return func(c *Client, ctx context.Context) (adminapi.Change, error) {
		body, err := json.Marshal(request)
		if err != nil {
			return adminapi.Change{}, err
		}
		return call[adminapi.Change](ctx, c, http.MethodPost, path, nil, body)
	}
}

func call[Reply any](ctx context.Context, c *Client, method, path string, query url.Values, body []byte) (reply Reply, err error) {
	if c.pool != "" {
		path = adminapi.PoolPrefix + c.pool + "/" + path
	}
	target := c.base.JoinPath(adminapi.Prefix, path)
	target.RawQuery = query.Encode()
	req, err := http.NewRequestWithContext(ctx, method, target.String(), bytes.NewReader(body))
	if err != nil {
		return reply, err
	}
	req.Header.Set("Content-Type", "application/json")
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	resp, err := c.http.Do(req)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return reply, urlErr.Err
	} else if err != nil {
		return reply, err
	}
	defer resp.Body.Close()
	decoder := json.NewDecoder(io.LimitReader(resp.Body, maxReplySize))
	ours := resp.Header.Get(adminapi.Header) != ""
	if pools := resp.Header.Get(adminapi.PoolsHeader); pools != "" {
		c.pools.Store(new(strings.Split(pools, ",")))
	}
	refusal := &adminapi.Error{Status: resp.StatusCode}
	switch {
	case ours && resp.StatusCode == http.StatusOK:
		return reply, decoder.Decode(&reply)
	case !ours || decoder.Decode(refusal) != nil:
		return reply, fmt.Errorf("%s answered %d %s, and not as poolgate's admin handler does; is it mounted at that path?",
			c.base, resp.StatusCode, http.StatusText(resp.StatusCode))
	}
	return reply, refusal
}

// Printable escapes whatever in s could move a terminal's cursor or reorder its text.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}
