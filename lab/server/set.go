package server

import (
	"fmt"
	"os"
	"path/filepath"
)

// SetEnv names the variable that chooses the database servers. If it is empty,
// they are the machine's own PostgreSQL and MariaDB. "newest" means the
// PostgreSQL and MySQL that scripts/install-newest-servers installs. An absolute
// path means a folder that holds postgresql/bin and mysql/bin.
const SetEnv = "POOLGATE_SERVERS"

// IsMySQL reports whether StartMariaDB starts MySQL in place of MariaDB.
func IsMySQL() bool { return os.Getenv(SetEnv) != "" }

// findInSet returns the path of a product's program in the set that SetEnv
// names. Its error is no NotInstalledError, which would skip the very tests
// that were asked for.
func findInSet(product, program string) (string, error) {
	set := os.Getenv(SetEnv)
	roots, advice := []string{set}, ""
	switch {
	case set == "newest":
		// Root installs outside its home, which the servers' accounts cannot enter.
		roots, advice = []string{"/opt/poolgate"}, "; run scripts/install-newest-servers"
		if os.Geteuid() != 0 {
			cache := os.Getenv("XDG_CACHE_HOME")
			if cache == "" {
				cache = filepath.Join(os.Getenv("HOME"), ".cache")
			}
			roots = append(roots, filepath.Join(cache, "poolgate"))
		}
	case !filepath.IsAbs(set):
		return "", fmt.Errorf("%s is %q; want it empty, \"newest\" or an absolute path", SetEnv, set)
	}
	var path string
	for _, root := range roots {
		path = filepath.Join(root, product, "bin", program)
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is %q, but there is no %s%s", SetEnv, set, path, advice)
}
