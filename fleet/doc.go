// Package fleet keeps all the instances of one or more services within one
// budget of database connections, and moves that budget to where the work is.
//
//	member, err := fleet.Join(ctx, pool.Gate(), fleet.Config{Budget: 280, MaxInstances: 12})
//	defer member.Close()
//
// Each instance always has a floor, and leases the rest of its share through a
// [Store]: by default a table in the database that it already uses. No request
// waits on the store, and nothing depends on clocks agreeing. docs/fleet.md
// states the guarantee and what it assumes.
package fleet
