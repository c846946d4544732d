package server

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
)

// ports keeps a server's ports its own while it is being set up or is stopped. They are
// below every system's ephemeral range, so no outgoing connection takes one. Holding the
// UDP port of the same number keeps away the servers of other processes.
type ports struct{ held []net.PacketConn }

func (p *ports) reserve() (port string, err error) {
	const first, count = 15000, 17000
	for range 100 {
		port = strconv.Itoa(first + rand.IntN(count))
		if err = p.claim(port); err == nil {
			return port, nil
		}
	}
	return "", errors.Join(errors.New("no free loopback port"), err)
}

func (p *ports) claim(port string) error {
	addr := net.JoinHostPort(host, port)
	udp, err := net.ListenPacket("udp", addr)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp", addr)
	if err != nil {
		return errors.Join(err, udp.Close())
	}
	p.held = append(p.held, udp)
	return tcp.Close()
}

func (p *ports) release() (err error) {
	for _, udp := range p.held {
		err = errors.Join(err, udp.Close())
	}
	p.held = nil
	return err
}
