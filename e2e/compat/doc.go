// Package compat has only tests. They run libraries that people put on top of
// a pool, unchanged, on gated handles.
package compat
