package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const sample = `package shop

type Tx interface {
	Exec(string) error
	Commit() error
	Rollback() error
}

type DB interface{ Begin() (Tx, error) }

func needsItsDefer(db DB) error {
	tx, err := db.Begin()
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if err := tx.Exec("q"); err != nil {
		return err
	}
	return tx.Commit()
}

func doesNot(db DB) error {
	tx, _ := db.Begin()
	defer tx.Rollback()
	return tx.Commit()
}

// A transaction put in a slice counts as handed on, so its leak is missed.
func beyondTheAnalyzer(db DB) error {
	tx, _ := db.Begin()
	defer tx.Rollback()
	if err := []Tx{tx}[0].Exec("q"); err != nil {
		return err
	}
	return tx.Commit()
}
`

func TestCountsFoundMissedAndHarmlessSeeds(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"go.mod": "module example.com/shop\n\ngo 1.26\n", "a.go": sample} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var out strings.Builder
	if err := run(&out, dir, nil); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"a.go:31: deleted defer, Tx", "1 harmless deletions left out, 4 of 5 seeded leaks found"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
}
