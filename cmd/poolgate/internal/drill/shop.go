package drill

import (
	"context"

	"github.com/poolgate/poolgate"
	"github.com/poolgate/poolgate/lab/load"
)

// shop makes the generator's calls look like a service's on the admin page. It names
// each operation after its stream, and gives each of the tour's a function of its own.
// The streams of other scenarios show the generator's call sites.
type shop struct{ load.Pool }

func (s shop) Query(ctx context.Context, st load.Statement) (float64, error) {
	poolgate.Helper()
	ctx, st.NameCaller = poolgate.WithOperation(ctx, st.Stream.Name), true
	switch st.Stream.Name {
	case "checkout":
		return s.placeOrder(ctx, st)
	case "browse":
		return s.listProducts(ctx, st)
	case "sales-report":
		return s.sumSales(ctx, st)
	case "export":
		return s.exportOrders(ctx, st)
	}
	return s.Pool.Query(ctx, st)
}

func (s shop) placeOrder(ctx context.Context, st load.Statement) (float64, error) {
	return s.Pool.Query(ctx, st)
}

func (s shop) listProducts(ctx context.Context, st load.Statement) (float64, error) {
	return s.Pool.Query(ctx, st)
}

func (s shop) sumSales(ctx context.Context, st load.Statement) (float64, error) {
	return s.Pool.Query(ctx, st)
}

func (s shop) exportOrders(ctx context.Context, st load.Statement) (float64, error) {
	return s.Pool.Query(ctx, st)
}
