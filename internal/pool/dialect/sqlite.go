package dialect

// An in-memory database lives and dies with its connection, so SQLite is not Remote.
var sqlite = &Dialect{Database: SQLite}
