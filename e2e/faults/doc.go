// Package faults has only tests. They put real servers behind a relay that
// delays, freezes, cuts and redirects, and check the pools' promises through
// every kind of handle. Tests named TestPlain... show the same fault on a pool
// with no gate, since a case that passes there proves nothing.
//
// The soak runs one round of its faults by default. For five minutes of them:
//
//	go test -race ./e2e/faults -run Soak -v -soak 5m -seed 7
package faults
