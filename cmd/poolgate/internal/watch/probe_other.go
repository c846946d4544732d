//go:build !linux

package watch

import (
	"errors"
	"fmt"
	"runtime"
)

type probe struct{}

func attach(Config) (*probe, error) {
	return nil, fmt.Errorf("this needs eBPF, so Linux 5.15 or later and root, and this system is %s; run it on the host of the service, or use 'poolgate doctor' from here", runtime.GOOS)
}

func (*probe) drain(func(event)) error { return errors.ErrUnsupported }
func (*probe) sample() (sample, error) { return sample{}, errors.ErrUnsupported }
func (*probe) close() error            { return nil }
