package watch

import (
	"bytes"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

//go:embed bpf/watch.o
var object []byte

// fusePrograms is in the order of attachment: nothing is counted before it can be uncounted.
var fusePrograms = []string{"fuse_release", "fuse_connect4", "fuse_connect6"}

// probe owns what is in the kernel. Nothing is pinned, so all of it goes with
// the process's file descriptors.
type probe struct {
	objects     *ebpf.Collection
	events      *ringbuf.Reader
	held, bound *link.Iter
	group       cgroup
	closers     []io.Closer
}

func attach(c Config) (*probe, error) {
	if err := checkCapabilities(c.Fuse != nil); err != nil {
		return nil, err
	}
	var group cgroup
	if c.Cgroup != "" {
		var err error
		if group, err = openCgroup(c.Cgroup); err != nil {
			return nil, err
		}
		defer group.dir.Close()
	}
	spec, err := configure(c, group.id)
	if err != nil {
		return nil, err
	}
	p := &probe{group: group}
	if p.objects, err = ebpf.NewCollection(spec); err != nil {
		return nil, explain(err)
	}
	if err := p.link(c.Fuse != nil); err != nil {
		return nil, errors.Join(explain(err), p.close())
	}
	return p, nil
}

func explain(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("the kernel forbids eBPF here; it needs root on the host, outside a user namespace, a seccomp filter and lockdown: %w", err)
	}
	return fmt.Errorf("cannot load the eBPF programs, which need Linux 5.15 or later (5.18 on arm64) with /sys/kernel/btf/vmlinux: %w", err)
}

// configure writes the filters into the programs, so they never run without them.
func configure(c Config, cgroupID uint64) (*ebpf.CollectionSpec, error) {
	spec, err := ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
	if err != nil {
		return nil, err
	}
	table := spec.Maps["destinations"]
	for key, value := range destinationTable(c.To) {
		table.Contents = append(table.Contents, ebpf.MapKV{Key: key, Value: value})
	}
	table.MaxEntries = uint32(max(1, len(table.Contents)))

	v := spec.Variables
	errs := []error{v["any_destination"].Set(len(c.To) == 0), v["only_cgroup"].Set(cgroupID)}
	f := c.Fuse
	if f == nil {
		for _, name := range fusePrograms {
			delete(spec.Programs, name)
		}
		return spec, errors.Join(errs...)
	}
	errs = append(errs, v["fuse_for"].Set(int64(f.For)))
	if f.MaxOpen != nil {
		errs = append(errs, v["fuse_max_open"].Set(int64(*f.MaxOpen)))
	}
	if f.MaxRate != nil {
		gap := int64(math.Ceil(float64(time.Second) / *f.MaxRate))
		atOnce := max(1, int64(*f.MaxRate))
		errs = append(errs, v["fuse_gap"].Set(gap), v["fuse_burst"].Set((atOnce-1)*gap))
	}
	return spec, errors.Join(errs...)
}

func destinationTable(to []netip.AddrPort) map[endpoint]uint32 {
	const listedHosts, anyHost = 1, 2
	table := map[endpoint]uint32{}
	for _, d := range to {
		port := endpoint{Port: uint32(d.Port())}
		if d.Addr().IsValid() {
			table[port] = max(table[port], listedHosts)
			table[endpoint{d.Addr().As16(), port.Port}] = listedHosts
		} else {
			table[port] = anyHost
		}
	}
	return table
}

func (p *probe) link(fuse bool) (err error) {
	programs := p.objects.Programs
	if p.events, err = ringbuf.NewReader(p.objects.Maps["events"]); err != nil {
		return err
	}
	p.closers = append(p.closers, p.events)
	// A deadline in the past makes a read return what there is, without waiting.
	p.events.SetDeadline(time.Now())

	if p.held, err = link.AttachIter(link.IterOptions{Program: programs["list_held"]}); err != nil {
		return err
	}
	p.closers = append(p.closers, p.held)
	if p.bound, err = link.AttachIter(link.IterOptions{Program: programs["list_bound"]}); err != nil {
		return err
	}
	p.closers = append(p.closers, p.bound)
	tracepoint, err := link.AttachTracing(link.TracingOptions{Program: programs["state_changed"]})
	if err != nil {
		return err
	}
	p.closers = append(p.closers, tracepoint)
	if !fuse {
		return nil
	}
	for i, hook := range []ebpf.AttachType{ebpf.AttachCgroupInetSockRelease, ebpf.AttachCGroupInet4Connect, ebpf.AttachCGroupInet6Connect} {
		// link.AttachCgroup may fall back to a kind of attachment that outlives the process.
		l, err := link.AttachRawLink(link.RawLinkOptions{Target: int(p.group.dir.Fd()), Program: programs[fusePrograms[i]], Attach: hook})
		if err != nil {
			return err
		}
		p.closers = append(p.closers, l)
	}
	return nil
}

func (p *probe) close() error {
	var errs []error
	for _, c := range slices.Backward(p.closers) {
		errs = append(errs, c.Close())
	}
	p.closers = nil
	p.objects.Close()
	return errors.Join(errs...)
}

// drain hands over the waiting events. It stops after one buffer's worth, so
// that a storm cannot hold up the report.
func (p *probe) drain(add func(event)) error {
	var record ringbuf.Record
	var e event
	for left := p.events.BufferSize(); left > 0; left -= len(record.RawSample) {
		if err := p.events.ReadInto(&record); errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return err
		}
		if _, err := binary.Decode(record.RawSample, binary.NativeEndian, &e); err != nil {
			return err
		}
		add(e)
	}
	return nil
}

func (p *probe) sample() (s sample, err error) {
	if s.held, err = list[held](p.held); err != nil {
		return s, fmt.Errorf("listing connections: %w", err)
	}
	if s.bound, err = list[bound](p.bound); err != nil {
		return s, fmt.Errorf("listing ports: %w", err)
	}
	v := p.objects.Variables
	stats, err := p.objects.Programs["state_changed"].Stats()
	err = errors.Join(err, v["lost"].Get(&s.lost), v["fuse_open"].Get(&s.fuseOpen), v["fuse_refused"].Get(&s.fuseRefused), readHost(&s))
	if err != nil {
		return s, err
	}
	// The kernel skips a program that would interrupt itself.
	s.lost += stats.RecursionMisses
	s.cgroupGone = p.group.gone()
	return s, nil
}

func list[R held | bound](iter *link.Iter) ([]R, error) {
	file, err := iter.Open()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var data bytes.Buffer
	// EAGAIN is the kernel pausing after a million objects that gave no output.
	for err = unix.EAGAIN; errors.Is(err, unix.EAGAIN); {
		_, err = data.ReadFrom(file)
	}
	if err != nil || data.Len() == 0 {
		return nil, err
	}
	records := make([]R, data.Len()/binary.Size(new(R)))
	_, err = binary.Decode(data.Bytes(), binary.NativeEndian, records)
	return records, err
}
