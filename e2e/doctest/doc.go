// Package doctest has only tests. They read the README and the pages under
// docs, and check what those show against the code: Go snippets, names in
// prose, YAML files, command lines and links.
//
// Go's test cache does not see the pages change, so run it with -count=1.
package doctest
