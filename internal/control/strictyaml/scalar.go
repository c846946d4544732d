package strictyaml

import (
	"encoding"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	durationType = reflect.TypeFor[time.Duration]()
	grouped      = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)
	spacedUnit   = regexp.MustCompile(` *([a-zµ]+) *`)
)

func isScalar(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.String, reflect.Bool, reflect.Int, reflect.Int32, reflect.Int64, reflect.Float64:
		return true
	}
	return reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// parseScalar goes by the type of v and not by how YAML would type the text,
// so that quotes make no difference, "off" can be a name, and 010 is ten.
func parseScalar(text string, v reflect.Value) error {
	if len(text) > maxText {
		return fmt.Errorf("has %d bytes; the limit is %d", len(text), maxText)
	}
	if u, ok := reflect.TypeAssert[encoding.TextUnmarshaler](v.Addr()); ok {
		return u.UnmarshalText([]byte(text))
	}
	word := strings.ToLower(strings.TrimSpace(text))
	switch {
	case v.Kind() == reflect.String:
		v.SetString(text)
	case v.Type() == durationType:
		d, err := ParseDuration(text)
		v.SetInt(int64(d))
		return err
	case v.Kind() == reflect.Bool:
		switch word {
		case "true", "yes", "on", "1":
			v.SetBool(true)
		case "false", "no", "off", "0":
			v.SetBool(false)
		default:
			return fmt.Errorf("is %.40q; want true or false", text)
		}
	case v.CanInt():
		// No fraction is taken, since 1.000 is a thousand in much of the world.
		n, err := strconv.ParseInt(strings.ReplaceAll(strings.TrimSuffix(word, ".0"), "_", ""), 10, v.Type().Bits())
		if err != nil {
			return fmt.Errorf("is %.40q; want a whole number, such as 1000", text)
		}
		v.SetInt(n)
	default:
		f, err := strconv.ParseFloat(word, 64)
		if err != nil || math.IsNaN(f) || math.IsInf(f, 0) {
			return fmt.Errorf("is %.40q; want a number, such as 2.5", text)
		}
		if grouped.MatchString(word) {
			return fmt.Errorf("is %s, which some would read as thousands; write %s or %s0", word, strings.ReplaceAll(word, ".", ""), word)
		}
		v.SetFloat(f)
	}
	return nil
}

// ParseDuration is time.ParseDuration with spaces allowed around units, and
// errors that say what to write. The error reads on from a field's name.
func ParseDuration(text string) (time.Duration, error) {
	word := spacedUnit.ReplaceAllString(strings.TrimSpace(text), "$1")
	d, err := time.ParseDuration(word)
	if _, notNumber := strconv.ParseFloat(word, 64); err != nil && notNumber == nil {
		return 0, fmt.Errorf("is %.40s, with no unit; write %.40[1]sms or %.40[1]ss", word)
	}
	if err != nil {
		return 0, fmt.Errorf("is %.40q; want a duration in ms, s, m or h, such as 250ms or 1h30m", text)
	}
	return d, nil
}
