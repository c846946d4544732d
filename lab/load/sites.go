package load

import "context"

type call func(context.Context, Pool, Statement) (float64, error)

// A call site is a handler and the store function that it calls, just above the
// pool on the stack, as they would be in a service. Each pair is a call stack of
// its own.
var (
	handlers = [...]call{
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return st.store()(ctx, p, st) },
	}
	stores = [...]call{
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
		func(ctx context.Context, p Pool, st Statement) (float64, error) { return p.Query(ctx, st) },
	}
)

// LookupSite is the call site of every lookup. Streams may use those below it.
const LookupSite = len(handlers)*len(stores) - 1

func (st Statement) handler() call { return handlers[st.Site/len(stores)] }
func (st Statement) store() call   { return stores[st.Site%len(stores)] }
