package fleet

import (
	"encoding/json"
	"fmt"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/poolgate/poolgate/config"
)

// format is the version in every record. A later release may add fields and
// keep the version, since unknown fields are ignored. It must go on reading
// this one: old and new instances share a store during every rollout.
const format = 1

// keys is the prefix of one fleet's keys.
type keys string

func keysOf(fleet string) keys { return keys(fleet + "/") }

func (k keys) head() string      { return string(k) + "head" }
func (k keys) members() string   { return string(k) + "member/" }
func (k keys) pages() string     { return string(k) + "page/" }
func (k keys) page(n int) string { return k.pages() + strconv.Itoa(n) }
func (k keys) overrides() string { return string(k) + "override/" }

// labelOf names a fleet in the labels of its connections.
func labelOf(fleet string) string { return fmt.Sprintf("%08x", uint32(hash(fleet))) }

// millis is a duration as records hold it.
type millis int64

func millisOf(d time.Duration) millis    { return millis((d + time.Millisecond - 1) / time.Millisecond) }
func (m millis) duration() time.Duration { return time.Duration(m) * time.Millisecond }
func (m millis) isLease() bool           { return m >= millisOf(minLease) && m <= millisOf(maxLease) }

// head is the record that the leader rewrites in every round, and that another
// instance must swap to take its place. No value of it ever recurs.
type head struct {
	Format int    `json:"v"`
	Term   string `json:"term"`
	Round  uint64 `json:"round"`
	// Leader is empty once it has resigned.
	Leader string `json:"leader"`
	// Heir gets the first try at succeeding it.
	Heir  string `json:"heir,omitempty"`
	Lease millis `json:"lease_ms"`
	// Overrides changes whenever the published overrides do.
	Overrides string `json:"overrides,omitempty"`
}

func (h head) valid() bool { return h.Format == format && h.Lease.isLease() }

// report is what an instance says of itself. It stays true however late it is
// read: the instance holds no more than Held until it takes a grant that
// answers this beat or a later one.
type report struct {
	Format int    `json:"v"`
	Beat   uint64 `json:"beat"`
	// Term is that of the latest head that the instance had read.
	Term string `json:"term"`
	// Page is where it looks for its grant.
	Page int `json:"page"`

	Instance     string `json:"instance"`
	Service      string `json:"service"`
	Weight       int    `json:"weight"`
	Floor        int    `json:"floor"`
	Budget       int    `json:"budget"`
	MaxInstances int    `json:"max_instances"`
	Lease        millis `json:"lease_ms"`
	Uptime       millis `json:"uptime_ms"`

	Share int `json:"share"`
	// Held is the greater of Share and the connections still open.
	Held int `json:"held"`
	usage
	// Leaving means that it is at its floor for good.
	Leaving bool `json:"leaving,omitempty"`
	// FloorRule says where Floor, which is the floor at this beat, comes from.
	FloorRule floorRule `json:"floor_rule,omitempty"`
}

type floorRule string

const (
	// fixedFloor is Config.Floor.
	fixedFloor floorRule = "fixed"
	// halfSplit starts at 1, and is then set by grants.
	halfSplit floorRule = "half"
	// firstRelease has a fixed floor too. As leader it takes every floor for
	// fixed, and so reserves too little for an instance that it has lost sight of.
	firstRelease floorRule = ""
)

// usage is what a gate has and wants.
type usage struct {
	Open int `json:"open"`
	// Outside counts the connections outside the cap, but for the first
	// control connection.
	Outside int     `json:"outside,omitempty"`
	Want    int     `json:"want"`
	Max     int     `json:"max"`
	Demand  float64 `json:"demand"`
}

func (r report) valid() bool {
	counts := []int{r.Page, r.Floor, r.Budget, r.Share, r.Held, r.Open, r.Outside, r.Want, r.Max}
	return r.Format == format && r.Beat > 0 && r.Lease.isLease() &&
		r.Weight >= 1 && r.Weight <= maxWeight && r.MaxInstances >= 1 && r.MaxInstances <= maxInstances &&
		slices.Min(counts) >= 0 && slices.Max(counts) <= maxCount
}

// page holds the grants of about pageSize instances, so that what each one
// reads does not grow with the fleet.
type page struct {
	Format int              `json:"v"`
	Grants map[string]grant `json:"grants"`
}

const pageSize = 32

func (p page) valid() bool { return p.Format == format }

// grant answers one beat, and lasts for a lease from when that beat was made.
type grant struct {
	Beat uint64 `json:"beat"`
	// Share is zero to renew whatever the instance has.
	Share int `json:"share,omitempty"`
	// Floor is how much of Share the instance keeps when the lease runs out,
	// if that is more than its first floor.
	Floor int `json:"floor,omitempty"`
}

// published is an override. Its record's TTL says when it ends, and not Expires,
// which is by the publisher's clock. A release that does not know its Kind logs
// and ignores it.
type published struct {
	Format int `json:"v"`
	config.Override
}

func (p published) valid() bool { return p.Format == format }

type record interface{ valid() bool }

func encode[R record](r R) string {
	text, err := json.Marshal(r)
	if err != nil {
		panic(fmt.Sprintf("fleet: encoding %T: %v", r, err))
	}
	return string(text)
}

// decode returns the zero record and false for one that is absent, damaged or
// of a later format.
func decode[R record](text string) (R, bool) {
	var r, zero R
	if json.Unmarshal([]byte(text), &r) != nil || !r.valid() {
		return zero, false
	}
	return r, true
}

func valueOf(records []Record, key string) string {
	for _, r := range records {
		if r.Key == key {
			return r.Value
		}
	}
	return ""
}

// under returns the records whose keys begin with prefix, in order of key.
func under(records []Record, prefix string) []Record {
	var found []Record
	for _, r := range records {
		if strings.HasPrefix(r.Key, prefix) {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b Record) int { return strings.Compare(a.Key, b.Key) })
	return found
}

// digest identifies a sorted set of records. That of no records is empty.
func digest(records []Record) string {
	if len(records) == 0 {
		return ""
	}
	var all strings.Builder
	for _, r := range records {
		all.WriteString(r.Key + "\x00" + r.Value + "\x00")
	}
	return strconv.FormatUint(hash(all.String()), 16)
}

func hash(s string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(s))
	return h.Sum64()
}
