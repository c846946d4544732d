package load

import "context"

// sites gives each kind of request a function of its own, just above the pool
// on the stack, as a handler would be in a service. That is all that poolgate
// has to tell unlabelled work apart by.
var sites = [...]func(context.Context, Pool, Statement) (float64, error){
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
}
