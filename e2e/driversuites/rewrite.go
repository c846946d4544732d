package main

import (
	"fmt"
	"regexp"
)

// rules turn a call of a bare constructor into a call of the shim. A rule's
// keep names something of the package that the call used, which may have been
// the file's only use of that import.
var rules = []struct {
	call     *regexp.Regexp
	to, keep string
}{
	{regexp.MustCompile(`\bsql\.(Open|OpenDB)\(`), "shim.$1(", "sql.Open"},
	{regexp.MustCompile(`\bpgxpool\.(New|NewWithConfig)\(`), "shim.$1(", "pgxpool.New"},
	{regexp.MustCompile(`\bstdlib\.OpenDB\(`), "shim.OpenPgxDB(", "stdlib.OpenDB"},
	{regexp.MustCompile(`\bstdlib\.OpenDBFromPool\(`), "shim.OpenDBFromPool(", "stdlib.OpenDB"},
	{regexp.MustCompile(`\b(\w+)\.Raw\(`), "shim.Raw($1, ", "shim.Raw"},
}

var packageClause = regexp.MustCompile(`(?m)^package \w+`)

// rewrite makes a Go file open its pools through the shim at shimPath. Every
// line keeps its number, so that a failure can be looked up in the module cache.
func rewrite(source, shimPath string) string {
	var keeps string
	for _, r := range rules {
		if r.call.MatchString(source) {
			source = r.call.ReplaceAllString(source, r.to)
			keeps += "\nvar _ = " + r.keep + "\n"
		}
	}
	if keeps == "" {
		return source
	}
	end := packageClause.FindStringIndex(source)[1]
	return fmt.Sprintf("%s; import %q%s%s", source[:end], shimPath, source[end:], keeps)
}
