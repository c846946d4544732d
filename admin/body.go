package admin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
)

// plainly rewords an error of encoding/json, which names Go's types, for whoever sent the body.
func plainly(err error) error {
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case errors.Is(err, io.EOF), ok && wrong.Field == "":
		return errors.New("the body is not a JSON object")
	case !ok:
		return fmt.Errorf("reading the body: %.200w", err)
	}
	field := wrong.Field[strings.LastIndex(wrong.Field, ".")+1:] // the path may name an embedded struct
	number, isNumber := strings.CutPrefix(wrong.Value, "number ")
	switch kind := wrong.Type.Kind(); {
	case isNumber && kind == reflect.Int:
		return fmt.Errorf("%s is %.40s; want a whole number from 1 to a million", field, number)
	case isNumber:
		return fmt.Errorf("%s is %.40s, which is out of range", field, number)
	case kind == reflect.String:
		return fmt.Errorf("%s must be text in quotes", field)
	case kind == reflect.Bool:
		return fmt.Errorf("%s must be true or false", field)
	}
	return fmt.Errorf("%s must be a number, without quotes", field)
}
