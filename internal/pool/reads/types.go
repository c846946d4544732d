package reads

import (
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/poolgate/poolgate/internal/pool/peek"
)

// types lends out copies of a connection's type map. The callers of a group scan
// side by side, while the connection does other work, and a map is for one goroutine.
type types struct {
	original *pgtype.Map // itself a copy, which is only read; nil if none can be made
	// from and size show whether the connection has registered anything since.
	from  map[uint32]*pgtype.Type
	size  int
	spare sync.Pool
}

// registered is what the user has added to a map. Its own Copy method leaves
// some of that out, and shares codecs that write to themselves.
type registered struct {
	types map[uint32]*pgtype.Type
	names map[reflect.Type]string
}

func registeredIn(m *pgtype.Map) (_ registered, ok bool) {
	types, hasTypes := peek.Field[map[uint32]*pgtype.Type](m, "oidToType")
	names, hasNames := peek.Field[map[reflect.Type]string](m, "reflectTypeToName")
	if !hasTypes || !hasNames {
		return registered{}, false
	}
	return registered{*types, *names}, true
}

// copyTypes brings s.types up to date, and reports whether rows can be scanned without the connection.
func (s *Session) copyTypes() bool {
	m := s.conn.TypeMap()
	r, _ := registeredIn(m)
	if size := len(r.names) + len(m.TryWrapScanPlanFuncs); s.types == nil || s.types.size != size || !maps.Equal(r.types, s.types.from) {
		s.types = &types{original: copyMap(m), from: maps.Clone(r.types), size: size}
	}
	return s.types.original != nil
}

func (t *types) get() *pgtype.Map {
	if m, ok := t.spare.Get().(*pgtype.Map); ok {
		return m
	}
	return copyMap(t.original)
}

func (t *types) put(m *pgtype.Map) { t.spare.Put(m) }

// copyMap returns a map that shares nothing that changes with m, or nil.
func copyMap(m *pgtype.Map) *pgtype.Map {
	r, ok := registeredIn(m)
	if !ok {
		return nil
	}
	c, copies := pgtype.NewMap(), copier{}
	c.TryWrapScanPlanFuncs, c.TryWrapEncodePlanFuncs = slices.Clone(m.TryWrapScanPlanFuncs), slices.Clone(m.TryWrapEncodePlanFuncs)
	for _, t := range r.types {
		c.RegisterType(copies.typeOf(t))
	}
	for goType, name := range r.names {
		c.RegisterDefaultPgType(reflect.Zero(goType).Interface(), name)
	}
	if copies.failed {
		return nil
	}
	return c
}

// copier notes whether it has met a codec that it cannot copy.
type copier struct{ failed bool }

func (c *copier) typeOf(t *pgtype.Type) *pgtype.Type {
	if t == nil {
		return nil
	}
	return &pgtype.Type{Name: t.Name, OID: t.OID, Codec: c.codec(t.Codec)}
}

func (c *copier) codec(codec pgtype.Codec) pgtype.Codec {
	switch codec := codec.(type) {
	case *pgtype.EnumCodec: // it keeps the members that it has seen
		return &pgtype.EnumCodec{}
	case *pgtype.ArrayCodec:
		array := *codec
		array.ElementType = c.typeOf(codec.ElementType)
		return &array
	case *pgtype.RangeCodec:
		return &pgtype.RangeCodec{ElementType: c.typeOf(codec.ElementType)}
	case *pgtype.MultirangeCodec:
		return &pgtype.MultirangeCodec{ElementType: c.typeOf(codec.ElementType)}
	case *pgtype.TextFormatOnlyCodec:
		return &pgtype.TextFormatOnlyCodec{Codec: c.codec(codec.Codec)}
	case *pgtype.CompositeCodec:
		fields := slices.Clone(codec.Fields)
		for i := range fields {
			fields[i].Type = c.typeOf(fields[i].Type)
		}
		return &pgtype.CompositeCodec{Fields: fields}
	case nil, *pgtype.JSONCodec, *pgtype.JSONBCodec, *pgtype.XMLCodec, *pgtype.TimestampCodec, *pgtype.TimestamptzCodec:
		return codec // these only hold settings
	}
	// Any other is safe to share if it has no fields to write to.
	t := reflect.TypeOf(codec)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	c.failed = c.failed || t.Size() > 0
	return codec
}
