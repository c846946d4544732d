package tags

// Wanted reports whether a call of Context.Value is that of [From]. A context
// that holds its Tags within itself answers it, and saves the allocations of [With].
func Wanted(valueKey any) bool { return valueKey == key{} }
