package watch

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/poolgate/poolgate/lab/anydb"
)

// Resolve returns the destinations that HOST:PORT stands for. PORT or :PORT
// alone means that port on any host.
func Resolve(ctx context.Context, text string) ([]netip.AddrPort, error) {
	address := strings.TrimSpace(text)
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	host, portText, splitErr := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	// The text is not quoted back: it may be a misplaced connection string.
	if splitErr != nil || portErr != nil || port == 0 || strings.ContainsAny(host, "@=/") {
		return nil, errors.New("want HOST:PORT, [IPV6]:PORT or PORT, with a port from 1 to 65535")
	}
	if host == "" {
		return []netip.AddrPort{netip.AddrPortFrom(netip.Addr{}, uint16(port))}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, err
	}
	var to []netip.AddrPort
	for _, addr := range addrs {
		// A connect to the unspecified address goes to loopback.
		switch addr = addr.Unmap().WithZone(""); addr {
		case netip.IPv4Unspecified():
			addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		case netip.IPv6Unspecified():
			addr = netip.IPv6Loopback()
		}
		to = append(to, netip.AddrPortFrom(addr, uint16(port)))
	}
	return to, nil
}

// ResolveDSN returns the destinations of every host in a connection string.
// It does not connect to them.
func ResolveDSN(ctx context.Context, text string) ([]netip.AddrPort, error) {
	config, err := anydb.Parse(text)
	if err != nil {
		return nil, err
	}
	var addresses []string
	add := func(network, address string) {
		if strings.HasPrefix(network, "tcp") {
			addresses = append(addresses, address)
		}
	}
	if config.MySQL != nil {
		add(config.MySQL.Net, config.MySQL.Addr)
	} else {
		c := config.Postgres.ConnConfig
		add(pgconn.NetworkAddress(c.Host, c.Port))
		for _, f := range c.Fallbacks {
			// With sslmode=prefer, each host is listed twice in a row.
			if f.Host != c.Host || f.Port != c.Port {
				add(pgconn.NetworkAddress(f.Host, f.Port))
				c.Host, c.Port = f.Host, f.Port
			}
		}
	}
	if len(addresses) == 0 {
		return nil, errors.New("it names a Unix socket, and only TCP can be watched")
	}
	var all []netip.AddrPort
	for _, address := range addresses {
		to, err := Resolve(ctx, address)
		if err != nil {
			return nil, fmt.Errorf("its host: %w", err)
		}
		all = append(all, to...)
	}
	return all, nil
}
