package vet

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

const (
	sqlPath     = "database/sql"
	sqlxPath    = "github.com/jmoiron/sqlx"
	pgxPath     = "github.com/jackc/pgx/v5"
	pgxpoolPath = pgxPath + "/pgxpool"
)

func isDriver(path string) bool {
	return path == sqlPath || path == sqlxPath || path == pgxPath || path == pgxpoolPath
}

// kind is one sort of thing that must be ended.
type kind struct {
	problem string   // the finding; %s is the call that opened it
	advice  string   // what usually fixes it
	openers []string // a call of unknown code opens one if its name starts with one of these
	enders  []string // methods that end it
	// endsIfFalse and endsIfError are methods that have ended it when they
	// return false, or an error.
	endsIfFalse, endsIfError []string
}

var (
	rowsKind = &kind{
		problem: "rows from %s are not closed", advice: "defer Close",
		openers:     []string{"Query", "NamedQuery"},
		enders:      []string{"Close"},
		endsIfFalse: []string{"Next", "NextResultSet"},
		endsIfError: []string{"Err"},
	}
	// Unlike database/sql, pgx closes rows whose Scan fails.
	pgxRowsKind = &kind{
		problem: rowsKind.problem, advice: rowsKind.advice,
		openers:     []string{"Query"},
		enders:      []string{"Close"},
		endsIfFalse: []string{"Next"},
		endsIfError: []string{"Err", "Scan", "Values"},
	}
	rowKind = &kind{
		problem: "row from %s is not scanned", advice: "only Scan frees its connection",
		openers:     []string{"QueryRow"},
		enders:      []string{"Scan", "StructScan", "MapScan", "SliceScan"},
		endsIfError: []string{"Err"},
	}
	stmtKind = &kind{
		problem: "statement from %s is not closed", advice: "defer Close",
		openers: []string{"Prepare"},
		enders:  []string{"Close"},
	}
	txKind = &kind{
		problem: "transaction from %s is neither committed nor rolled back", advice: "defer Rollback",
		openers: []string{"Begin", "MustBegin"},
		enders:  []string{"Commit", "Rollback", "Close"},
	}
	connKind = &kind{
		problem: "connection from %s is not given back", advice: "defer Close or Release",
		openers: []string{"Acquire", "Conn"},
		enders:  []string{"Close", "Release", "Hijack"},
	}
	batchKind = &kind{
		problem: "batch results from %s are not closed", advice: "defer Close",
		openers: []string{"SendBatch"},
		enders:  []string{"Close"},
	}
)

var kinds = map[string]*kind{
	sqlPath + ".Rows": rowsKind, sqlxPath + ".Rows": rowsKind, pgxPath + ".Rows": pgxRowsKind,
	sqlPath + ".Row": rowKind, sqlxPath + ".Row": rowKind, pgxPath + ".Row": rowKind,
	sqlPath + ".Stmt": stmtKind, sqlxPath + ".Stmt": stmtKind, sqlxPath + ".NamedStmt": stmtKind,
	sqlPath + ".Tx": txKind, sqlxPath + ".Tx": txKind, pgxPath + ".Tx": txKind,
	sqlPath + ".Conn": connKind, sqlxPath + ".Conn": connKind, pgxpoolPath + ".Conn": connKind,
	pgxPath + ".BatchResults": batchKind,
}

// kindOf returns the kind of values of type t, or nil. Any type that can
// commit, roll back and run SQL counts as a transaction, which takes in the
// wrappers of ORMs and of applications.
func kindOf(t types.Type) *kind {
	name := typeName(t)
	if k, ok := kinds[name]; ok || name == "" {
		return k
	}
	const gormHandle = "gorm.io/gorm.DB" // pool, transaction and query in one type
	if name != gormHandle && hasMethod(t, "Commit") && hasMethod(t, "Rollback") && hasMethod(t, "Exec", "ExecContext") {
		return txKind
	}
	return nil
}

// canEnd reports whether a value of interface type t gives its holder a way to
// end a resource. The empty interface does: it is there to be asserted.
func (k *kind) canEnd(t types.Type) bool {
	iface, ok := t.Underlying().(*types.Interface)
	return !ok || iface.NumMethods() == 0 || hasMethod(t, k.enders...) || hasMethod(t, k.endsIfFalse...)
}

func isPool(t types.Type) bool {
	name := typeName(t)
	return name == sqlPath+".DB" || name == sqlxPath+".DB" || name == pgxpoolPath+".Pool"
}

// takesConnection reports whether a pool's method of this name needs a connection.
func takesConnection(method string) bool {
	return method != "AcquireAllIdle" && method != "Config" && hasPrefix(method,
		"Exec", "Query", "Begin", "Prepare", "Ping", "Conn", "Acquire", "SendBatch", "CopyFrom",
		"Get", "Select", "Named", "Must")
}

// waitOf describes how a call waits for something other than the database, or
// returns "".
func waitOf(call *ssa.CallCommon) string {
	fn := calleeObject(call)
	if fn == nil {
		return ""
	}
	name, sig := fn.FullName(), fn.Signature()
	short := strings.NewReplacer("(", "", "*", "", ")", "", "net/", "", "crypto/", "").Replace(name)
	switch {
	case name == "time.Sleep":
		return "sleep (time.Sleep)"
	case hasPrefix(name, "net.Dial", "net.Lookup", "(*net.Dialer).Dial", "(*net.Resolver).Lookup",
		"crypto/tls.Dial", "(*crypto/tls.Dialer).Dial", "net/smtp.SendMail", "net/smtp.Dial", "(*net/rpc.Client).Call"):
		return "network call (" + short + ")"
	case sig.Results().Len() == 2 && typeName(sig.Results().At(0).Type()) == "net/http.Response" &&
		slices.Contains([]string{"Do", "Get", "Head", "Post", "PostForm", "RoundTrip"}, fn.Name()):
		// By shape, to include the interfaces that stand in for an http.Client.
		return "network call (HTTP " + fn.Name() + ")"
	case sig.Variadic() && sig.Recv() != nil && isGRPCOptions(sig.Params().At(sig.Params().Len()-1).Type()):
		return "network call (gRPC " + fn.Name() + ")"
	}
	return ""
}

func isGRPCOptions(t types.Type) bool {
	slice, ok := t.(*types.Slice)
	return ok && typeName(slice.Elem()) == "google.golang.org/grpc.CallOption"
}

// typeName returns "path.Name" for a named type or a pointer to one, else "".
func typeName(t types.Type) string {
	if p, ok := types.Unalias(t).(*types.Pointer); ok {
		t = p.Elem()
	}
	if n, ok := types.Unalias(t).(*types.Named); ok && n.Obj().Pkg() != nil {
		return n.Obj().Pkg().Path() + "." + n.Obj().Name()
	}
	return ""
}

func hasMethod(t types.Type, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		obj, _, _ := types.LookupFieldOrMethod(t, true, nil, name)
		_, ok := obj.(*types.Func)
		return ok
	})
}

func hasPrefix(s string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(s, p) })
}

func isError(t types.Type) bool { return types.Identical(t, types.Universe.Lookup("error").Type()) }
