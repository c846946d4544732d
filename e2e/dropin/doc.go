// Package dropin holds only tests. They use a gated pool as an application
// does, and expect the results of the bare pool, or better ones where the bare
// pool loses or leaks data.
package dropin
