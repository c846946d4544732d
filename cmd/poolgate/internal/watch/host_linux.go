package watch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func checkCapabilities(fuse bool) error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("reading capabilities: %w", err)
	}
	has := func(c int) bool { return sets[c/32].Effective&(1<<(c%32)) != 0 }
	if has(unix.CAP_SYS_ADMIN) || has(unix.CAP_BPF) && has(unix.CAP_PERFMON) && (!fuse || has(unix.CAP_NET_ADMIN)) {
		return nil
	}
	return errors.New("eBPF needs privileges: run this with sudo, or with the capabilities CAP_BPF and CAP_PERFMON, and CAP_NET_ADMIN for a fuse")
}

type cgroup struct {
	dir *os.File
	id  uint64
}

// gone reports whether the cgroup was removed. A restart may make another at
// the same path, but that is not the one to which the programs are tied.
func (g cgroup) gone() bool {
	var stat unix.Stat_t
	return g.id != 0 && (unix.Stat(g.dir.Name(), &stat) != nil || stat.Ino != g.id)
}

// openCgroup takes a directory, or a path as /proc/PID/cgroup and systemctl show it.
func openCgroup(path string) (cgroup, error) {
	mount, err := cgroupMount()
	if err != nil {
		return cgroup{}, err
	}
	for _, name := range []string{path, filepath.Join(mount, strings.TrimPrefix(path, "0::"))} {
		dir, err := os.OpenFile(name, os.O_RDONLY|unix.O_DIRECTORY, 0)
		if errors.Is(err, os.ErrPermission) {
			return cgroup{}, err
		} else if err != nil {
			continue
		}
		var fs unix.Statfs_t
		var stat unix.Stat_t
		if fd := int(dir.Fd()); unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.CGROUP2_SUPER_MAGIC && unix.Fstat(fd, &stat) == nil {
			return cgroup{dir, stat.Ino}, nil
		}
		dir.Close()
	}
	return cgroup{}, fmt.Errorf("%q is not a cgroup under %s; the line of /proc/PID/cgroup that starts with 0:: names a process's", path, mount)
}

func cgroupMount() (string, error) {
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(mounts)) {
		if f := strings.Fields(line); len(f) > 2 && f[2] == "cgroup2" {
			return f[1], nil
		}
	}
	return "", errors.New("--cgroup needs cgroup v2, which is not mounted")
}

// hostPIDNamespace is the inode that the kernel gives to the first PID namespace.
const hostPIDNamespace = 0xEFFFFFFC

// readHost adds the facts of the command's own namespaces.
func readHost(s *sample) error {
	var net, pid unix.Stat_t
	if err := errors.Join(unix.Stat("/proc/self/ns/net", &net), unix.Stat("/proc/self/ns/pid", &pid)); err != nil {
		return fmt.Errorf("reading /proc/self/ns: %w", err)
	}
	s.netns, s.ownPIDs = uint32(net.Ino), pid.Ino != hostPIDNamespace

	ports, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	if err != nil {
		return err
	}
	var low, high int
	if _, err := fmt.Sscan(string(ports), &low, &high); err != nil {
		return fmt.Errorf("reading ip_local_port_range: %w", err)
	}
	s.portRange = high - low + 1
	s.overflows, err = listenOverflows()
	return err
}

func listenOverflows() (uint64, error) {
	netstat, err := os.ReadFile("/proc/self/net/netstat")
	if err != nil {
		return 0, err
	}
	// Each line of names is followed by a line of their values.
	column := -1
	for line := range strings.Lines(string(netstat)) {
		fields := strings.Fields(line)
		if column >= 0 && column < len(fields) {
			return strconv.ParseUint(fields[column], 10, 64)
		}
		column = slices.Index(fields, "ListenOverflows")
	}
	return 0, errors.New("/proc/net/netstat has no ListenOverflows")
}
