// Package differential tests that a gated pool behaves like a bare one. It has
// only tests.
//
// A seed picks a pool's settings and a program of random calls. The program
// runs on a bare pool and leaves a transcript. Then it runs on a gated pool,
// which must leave the same one, apart from what allowed_test.go lists.
package differential
