package inspect

import (
	"cmp"
	"net"
)

// tie finds the PgBouncer client, the instance and the call site of each backend.
//
// Behind PgBouncer a driver is told a made-up id, so the way leads from the
// backend's pid to PgBouncer's client, and from that address to the lease.
func tie(s *Snapshot) {
	backends := map[uint64]*Backend{}
	for _, b := range s.Backends() {
		backends[b.ID] = b
	}
	for _, pooler := range s.Poolers {
		for _, pool := range pooler.Pools {
			for pid, client := range pool.links {
				// The same pid under another user is another server's.
				if b := backends[pid]; b != nil && b.User == pool.User {
					b.Pooled, b.Client, pool.Backends = true, cmp.Or(client, b.Client), append(pool.Backends, b)
				}
			}
		}
	}
	byID, byAddr := map[uint64][]*Holder{}, map[string][]*Holder{}
	for _, instance := range s.Instances {
		for _, lease := range instance.Holders {
			h := &Holder{Instance: instance.Name(), Holder: lease}
			byID[h.Backend], byAddr[h.ClientAddr] = append(byID[h.Backend], h), append(byAddr[h.ClientAddr], h)
		}
	}
	for _, b := range backends {
		if b.Pooled {
			if found := byAddr[b.Client]; b.Client != "" && len(found) == 1 {
				b.Holder = found[0]
			}
			continue
		}
		found := byID[b.ID]
		for _, h := range found {
			// MySQL may show a client's name in place of its address.
			if port(h.ClientAddr) == port(b.Client) {
				b.Holder = h
			}
		}
		if b.Holder == nil && len(found) == 1 {
			b.Holder, found[0].Probable = found[0], true
		}
	}
}

func port(addr string) string {
	_, port, _ := net.SplitHostPort(addr) // a Unix socket has none
	return port
}

// Host returns an address without its port.
func Host(addr string) string {
	if host, _, err := net.SplitHostPort(addr); err == nil {
		return host
	}
	return cmp.Or(addr, "local")
}
