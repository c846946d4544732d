package adminclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/poolgate/poolgate/internal/control/strictyaml"
)

// Targets says which instances a command talks to. There is no default.
type Targets struct {
	// URLs are where handlers are mounted. With none, $POOLGATE_ADMIN lists them.
	URLs []string
	// Pool names the pool that calls are about. Empty means each instance's main one.
	Pool string
	// EveryAddress takes each address of a URL's host as an instance.
	EveryAddress bool
	// Token is used if set, or else TokenFile, or else $POOLGATE_TOKEN.
	Token, TokenFile string
	// Timeout limits each call. Zero means five seconds.
	Timeout time.Duration
	// LookupHost is nil for the system's resolver.
	LookupHost func(ctx context.Context, host string) ([]string, error)
}

// AddFlags defines --admin, --pool, --every-address, --token-file and --admin-timeout.
// The token has no flag, since other users can read a process's arguments.
func (t *Targets) AddFlags(flags *pflag.FlagSet) {
	flags.StringSliceVarP(&t.URLs, "admin", "a", nil, "`URL` of an instance's admin handler; repeat it or use commas (default $POOLGATE_ADMIN)")
	flags.StringVar(&t.Pool, "pool", "", "`name` of the pool, on instances that have several")
	flags.BoolVar(&t.EveryAddress, "every-address", false, "take every address of each URL's DNS name as an instance")
	flags.StringVar(&t.TokenFile, "token-file", "", "`file` that holds the token (default: the token in $POOLGATE_TOKEN)")
	flags.DurationVar(&t.Timeout, "admin-timeout", defaultTimeout, "time for each instance to answer")
}

const (
	defaultTimeout = 5 * time.Second
	callsAtOnce    = 64
)

// Clients returns a client for each instance, and none if no URL was given.
func (t Targets) Clients(ctx context.Context) ([]*Client, error) {
	token, err := t.token()
	if err != nil {
		return nil, err
	}
	if strings.ContainsAny(t.Pool, "/.%") {
		return nil, errors.New("--pool wants a name of letters, digits, - and _")
	}
	list := cmp.Or(strings.Join(t.URLs, ","), os.Getenv("POOLGATE_ADMIN"))
	var clients []*Client
	named := map[string]*Client{}
	for _, text := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		base, err := parseURL(text)
		if err != nil {
			return nil, err
		}
		addresses, err := t.addresses(ctx, base)
		if err != nil {
			return nil, err
		}
		for _, address := range addresses {
			c := t.newClient(base, address, token)
			if o := named[c.Name]; o != nil && o.base.Path != base.Path {
				c.Name += cmp.Or(base.Path, "/")
			}
			if named[c.Name] == nil {
				named[c.Name], clients = c, append(clients, c)
			}
		}
	}
	return clients, nil
}

func (t Targets) token() (string, error) {
	if t.Token != "" || t.TokenFile == "" {
		return strings.TrimSpace(cmp.Or(t.Token, os.Getenv("POOLGATE_TOKEN"))), nil
	}
	text, err := strictyaml.ReadFile(t.TokenFile)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		// The name is not repeated, since it may be the token itself.
		return "", fmt.Errorf("--token-file wants a file that holds the token: %w", pathErr.Err)
	}
	token := strings.TrimSpace(string(text))
	if err == nil && (token == "" || strings.ContainsFunc(token, unicode.IsControl)) {
		err = fmt.Errorf("%s: want the token on one line, and nothing else", t.TokenFile)
	}
	return token, err
}

func parseURL(text string) (*url.URL, error) {
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	// The text is not repeated, since it may be a misplaced connection string.
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || u.User != nil {
		return nil, errors.New("--admin wants a URL such as http://host:9090/poolgate, with no user or password")
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host, Path: strings.TrimRight(u.Path, "/")}, nil
}

// addresses returns one empty address if the URL is to be dialled as it is.
func (t Targets) addresses(ctx context.Context, base *url.URL) ([]string, error) {
	if !t.EveryAddress {
		return []string{""}, nil
	}
	lookup := t.LookupHost
	if lookup == nil {
		lookup = net.DefaultResolver.LookupHost
	}
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(t.Timeout, defaultTimeout))
	defer cancel()
	addresses, err := lookup(ctx, base.Hostname())
	if err != nil {
		return nil, fmt.Errorf("finding instances: %w", err)
	}
	port := cmp.Or(base.Port(), map[string]string{"http": "80", "https": "443"}[base.Scheme])
	for i, ip := range addresses {
		addresses[i] = net.JoinHostPort(ip, port)
	}
	slices.Sort(addresses)
	return addresses, nil
}

func (t Targets) newClient(base *url.URL, address, token string) *Client {
	// A kept connection could be closed under a change, which is not safe to resend.
	transport := &http.Transport{DisableKeepAlives: true}
	// Without TLS, whichever proxy $HTTP_PROXY names would read the token.
	if address == "" && base.Scheme == "https" {
		transport.Proxy = http.ProxyFromEnvironment
	}
	if address != "" {
		// The URL keeps its name, for the Host header and the certificate.
		transport.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, address)
		}
	}
	return &Client{Name: cmp.Or(address, base.Host), pool: t.Pool, base: base, token: token, http: &http.Client{
		Transport: transport, Timeout: cmp.Or(t.Timeout, defaultTimeout),
		// A redirect would carry the token elsewhere, or turn a change into a GET.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Result is one instance's answer.
type Result[T any] struct {
	Client *Client
	Value  T
	Err    error
}

// Each calls every client side by side, and returns the results in their order.
func Each[T any](ctx context.Context, clients []*Client, call func(*Client, context.Context) (T, error)) []Result[T] {
	results := make([]Result[T], len(clients))
	var group errgroup.Group
	group.SetLimit(callsAtOnce)
	for i, c := range clients {
		group.Go(func() error {
			value, err := call(c, ctx)
			results[i] = Result[T]{c, value, err}
			return nil
		})
	}
	_ = group.Wait() // errors are in the results
	return results
}

// EachPool is [Each] for every pool of each instance whose client names none.
// Where there are several, the name of a result's client has the pool's after it.
func EachPool[T any](ctx context.Context, clients []*Client, call func(*Client, context.Context) (T, error)) []Result[T] {
	var results []Result[T]
	var others []*Client
	var places []int
	for _, r := range Each(ctx, clients, call) {
		pools := r.Client.pools.Load()
		if r.Client.pool != "" || pools == nil || len(*pools) == 1 {
			results = append(results, r)
			continue
		}
		results = append(results, Result[T]{r.Client.of((*pools)[0]), r.Value, r.Err})
		for _, pool := range (*pools)[1:] {
			others, places = append(others, r.Client.of(pool)), append(places, len(results))
			results = append(results, Result[T]{})
		}
	}
	for i, r := range Each(ctx, others, call) {
		results[places[i]] = r
	}
	return results
}

func (c *Client) of(pool string) *Client {
	return &Client{Name: c.Name + " " + pool, pool: pool, base: c.base, token: c.token, http: c.http}
}
