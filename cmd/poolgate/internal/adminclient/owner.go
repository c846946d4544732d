package adminclient

import (
	"cmp"
	"os"
	"os/user"
)

// Owner returns the name given, or else that of whoever runs the command, or "".
func Owner(given string) string {
	if name := cmp.Or(given, os.Getenv("POOLGATE_OWNER"), os.Getenv("SUDO_USER")); name != "" {
		return name
	}
	if me, err := user.Current(); err == nil {
		return me.Username
	}
	return ""
}
