// Package poolgate keeps a service useful when its database connection pool is
// full. A [Gate] admits the work that can still finish, refuses the rest at
// once with a [Refusal], keeps one slow query or batch job from starving
// everything else, and names the code that holds the connections.
//
// Most programs start with pgxgate.Open or sqlgate.Open, which return a real
// *pgxpool.Pool or *sql.DB behind a gate, and use this package for [Config],
// [WithClass] and [ErrOverloaded].
package poolgate
