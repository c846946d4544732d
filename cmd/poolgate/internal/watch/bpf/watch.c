// The kernel's half of poolgate watch. Nothing here runs per packet or per
// send, and a socket that the filters exclude leaves no record.

#include "kernel.h"

// The kernel lets only programs with a GPL-compatible licence read its structures.
char licence[] SEC("license") = "Dual MIT/GPL";

const volatile __u64 source_sum = SOURCE_SUM;

// Set before loading.
const volatile bool any_destination = false;
const volatile __u64 only_cgroup = 0;
const volatile __u64 fuse_for = 0; // ns; 0 means no fuse
const volatile __s64 fuse_max_open = -1;
const volatile __u64 fuse_gap = 0;   // ns between connects; 0 means any rate
const volatile __u64 fuse_burst = 0; // ns by which connects may run ahead of the rate

__u64 lost = 0;
__u64 fuse_until = 0; // 0 until the connections already open are counted
__u64 fuse_due = 0;   // when the next connect is due at the steady rate
__s64 fuse_open = 0;
__u64 fuse_refused = 0;

// records.go mirrors the next five structures and the two enums.

struct endpoint {
	__u32 addr[4]; // IPv4 is mapped into IPv6
	__u32 port;
};

struct flow {
	struct endpoint to;
	__u32 pid;
	char name[16];
};

enum { STARTED, CONNECTED, FAILED, NO_PORT, CLOSED, ABORTED, FUSED };

struct event {
	struct flow flow;
	__u64 elapsed; // ns since the connect; 0 if that was not seen
	__u32 kind, error;
};

struct held {
	struct flow flow;
	__u64 inode;
	__u32 netns;
	__u16 state, blocked;
};

struct bound {
	struct endpoint from, to;
	__u32 state, queued, backlog, drops;
};

enum { LISTED_HOSTS = 1, ANY_HOST };

// Each port has an entry with a zero address, and each listed host another.
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1);
	__type(key, struct endpoint);
	__type(value, __u32);
} destinations SEC(".maps");

struct conn {
	struct flow flow;
	__u64 since; // 0 if it is older than the watch
};

// The next two maps are keyed by the socket's address. Storage on the socket
// itself will not do: an iterator over files may not use it.
#define SOCKET_MAP(value_type) \
	struct { \
		__uint(type, BPF_MAP_TYPE_HASH); \
		__uint(map_flags, BPF_F_NO_PREALLOC); \
		__uint(max_entries, 1 << 18); \
		__type(key, __u64); \
		__type(value, value_type); \
	}

SOCKET_MAP(struct conn) conns SEC(".maps");

// The sockets in fuse_open. Only whoever inserts or deletes an entry moves that number.
SOCKET_MAP(__u32) counted SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 8 << 20);
} events SEC(".maps");

static __always_inline __u32 *port_entry(__u32 port)
{
	struct endpoint key = {.port = port};
	return bpf_map_lookup_elem(&destinations, &key);
}

static __always_inline bool wanted(struct endpoint *to)
{
	if (any_destination)
		return true;
	__u32 *hosts = port_entry(to->port);
	return hosts && (*hosts == ANY_HOST || bpf_map_lookup_elem(&destinations, to));
}

// A socket belongs to the cgroup in which it was made, as it does for the fuse's hooks.
static __always_inline bool in_cgroup(struct sock *sk)
{
	if (!only_cgroup)
		return true;
	struct cgroup *group = BPF_CORE_READ(sk, sk_cgrp_data.cgroup);
	for (int depth = 0; group && depth < 64; depth++) {
		if (BPF_CORE_READ(group, kn, id) == only_cgroup)
			return true;
		group = BPF_CORE_READ(group, self.parent, cgroup);
	}
	return false;
}

static __always_inline void set_ipv4(struct endpoint *e, __u32 addr)
{
	e->addr[2] = bpf_htonl(0xffff);
	e->addr[3] = addr;
}

static __always_inline void read_remote(struct endpoint *e, struct sock_common *sk)
{
	e->port = bpf_ntohs(sk->skc_dport);
	if (bpf_core_field_exists(sk->skc_v6_daddr) && sk->skc_family == AF_INET6)
		bpf_core_read(e->addr, sizeof(e->addr), &sk->skc_v6_daddr);
	else
		set_ipv4(e, sk->skc_daddr);
}

static __always_inline void read_local(struct endpoint *e, struct sock_common *sk)
{
	e->port = sk->skc_num;
	if (bpf_core_field_exists(sk->skc_v6_rcv_saddr) && sk->skc_family == AF_INET6)
		bpf_core_read(e->addr, sizeof(e->addr), &sk->skc_v6_rcv_saddr);
	else
		set_ipv4(e, sk->skc_rcv_saddr);
}

// Threads have names of their own; the process goes by its first thread's.
static __always_inline void read_process(struct flow *f, struct task_struct *task)
{
	f->pid = BPF_CORE_READ(task, tgid);
	BPF_CORE_READ_STR_INTO(&f->name, task, group_leader, comm);
}

// is_watched applies the filters, and reads the destination on the way.
static __always_inline bool is_watched(struct sock *sk, struct endpoint *to)
{
	__u16 family = sk->__sk_common.skc_family;
	if ((family != AF_INET && family != AF_INET6) || sk->sk_type != SOCK_STREAM || sk->sk_protocol != IPPROTO_TCP)
		return false;
	// An accepted socket inherits its listener's backlog.
	if (sk->sk_max_ack_backlog)
		return false;
	read_remote(to, &sk->__sk_common);
	return wanted(to) && in_cgroup(sk);
}

static __always_inline void emit(struct flow *flow, __u32 kind, __u64 since, __u32 error)
{
	struct event e = {.flow = *flow, .kind = kind, .error = error};
	if (since)
		e.elapsed = bpf_ktime_get_ns() - since;
	// The reader polls, which spares each connect a wake-up.
	if (bpf_ringbuf_output(&events, &e, sizeof(e), BPF_RB_NO_WAKEUP))
		__sync_fetch_and_add(&lost, 1);
}

// count adds a socket to the fuse's count, once, and returns the number of others.
static __always_inline __s64 count(__u64 key)
{
	__u32 unused = 0;
	if (bpf_map_update_elem(&counted, &key, &unused, BPF_NOEXIST))
		return fuse_open - 1;
	return __sync_fetch_and_add(&fuse_open, 1);
}

static __always_inline void uncount(__u64 key)
{
	if (!bpf_map_delete_elem(&counted, &key))
		__sync_fetch_and_add(&fuse_open, -1);
}

SEC("tp_btf/inet_sock_set_state")
int BPF_PROG(state_changed, struct sock *sk, int old, int new)
{
	__u64 key = (__u64)sk;
	struct conn fresh = {};
	if (!is_watched(sk, &fresh.flow.to))
		return 0;
	if (new == SYN_SENT) {
		// Only this change is sure to happen in the process that asked for it.
		read_process(&fresh.flow, (struct task_struct *)bpf_get_current_task());
		fresh.since = bpf_ktime_get_ns();
		emit(&fresh.flow, STARTED, 0, 0);
		if (bpf_map_update_elem(&conns, &key, &fresh, BPF_ANY))
			__sync_fetch_and_add(&lost, 1);
		return 0;
	}

	// The server has no such connection now, however long the process keeps the socket.
	if (fuse_for && (new == CLOSE || new == CLOSE_WAIT))
		uncount(key);
	struct conn *c = bpf_map_lookup_elem(&conns, &key);
	if (!c || new == SYN_RECV || new == CLOSE_WAIT)
		return 0;
	if (new == ESTABLISHED) {
		emit(&c->flow, CONNECTED, c->since, 0);
		return 0;
	}
	if (old == SYN_SENT || old == SYN_RECV) {
		bool had_port = BPF_CORE_READ((struct inet_sock *)sk, inet_sport);
		emit(&c->flow, had_port ? FAILED : NO_PORT, c->since, sk->sk_err);
	} else if (old == ESTABLISHED || old == CLOSE_WAIT) {
		// An orderly close passes through another state first.
		emit(&c->flow, new == CLOSE ? ABORTED : CLOSED, c->since, sk->sk_err);
	}
	bpf_map_delete_elem(&conns, &key);
	return 0;
}

// list_held lists the outgoing connections that processes hold, in all network
// namespaces. It also adopts those that are older than the watch.
SEC("iter/task_file")
int list_held(struct bpf_iter__task_file *ctx)
{
	struct task_struct *task = ctx->task;
	struct file *file = ctx->file;
	if (!task || !file) {
		// The list has ended, so the count is whole.
		if (fuse_for && !fuse_until)
			fuse_until = bpf_ktime_get_boot_ns() + fuse_for;
		return 0;
	}
	struct socket *socket = bpf_sock_from_file(file);
	if (!socket)
		return 0;
	struct sock *sk = socket->sk;
	struct held h = {};
	if (!sk || !is_watched(sk, &h.flow.to))
		return 0;
	h.state = sk->__sk_common.skc_state;
	if (h.state != ESTABLISHED && h.state != SYN_SENT && h.state != CLOSE_WAIT)
		return 0;
	read_process(&h.flow, task);
	h.inode = BPF_CORE_READ(file, f_inode, i_ino);
	h.netns = BPF_CORE_READ(sk, __sk_common.skc_net.net, ns.inum);
	h.blocked = (socket->flags & (1 << SOCK_NOSPACE)) && sk->sk_wmem_queued > 0;
	bpf_seq_write(ctx->meta->seq, &h, sizeof(h));

	__u64 key = (__u64)sk;
	struct conn older = {.flow = h.flow};
	bpf_map_update_elem(&conns, &key, &older, BPF_NOEXIST);
	// The iterator holds the file, so fuse_release is still to come.
	if (fuse_for && h.state != CLOSE_WAIT)
		count(key);
	return 0;
}

// list_bound lists the listeners and the sockets that take up a local port, in
// the reader's network namespace. All its cgroups share those ports.
SEC("iter/tcp")
int list_bound(struct bpf_iter__tcp *ctx)
{
	struct sock_common *common = ctx->sk_common;
	if (!common)
		return 0;
	struct bound b = {.state = common->skc_state};
	read_local(&b.from, common);
	if (b.state == LISTEN) {
		struct sock *sk = (struct sock *)bpf_skc_to_tcp_sock(common);
		if (!sk || !(any_destination || port_entry(b.from.port)))
			return 0;
		b.queued = BPF_CORE_READ(sk, sk_ack_backlog);
		b.backlog = BPF_CORE_READ(sk, sk_max_ack_backlog);
		b.drops = BPF_CORE_READ(sk, sk_drops.counter);
	} else {
		read_remote(&b.to, common);
		if (b.state == NEW_SYN_RECV || !wanted(&b.to))
			return 0;
	}
	bpf_seq_write(ctx->meta->seq, &b, sizeof(b));
	return 0;
}

// within_rate takes one turn of a token bucket that is kept as a single time.
static __always_inline bool within_rate(__u64 now)
{
	if (!fuse_gap)
		return true;
	for (int try = 0; try < 32; try++) {
		__u64 due = *(volatile __u64 *)&fuse_due;
		if (due > now + fuse_burst)
			return false;
		if (__sync_val_compare_and_swap(&fuse_due, due, (due > now ? due : now) + fuse_gap) == due)
			return true;
	}
	return false;
}

enum { REFUSE, ALLOW };

static __always_inline int judge(struct bpf_sock_addr *ctx, struct flow *flow)
{
	flow->to.port = bpf_ntohs(ctx->user_port);
	if (ctx->type != SOCK_STREAM || ctx->protocol != IPPROTO_TCP || !wanted(&flow->to))
		return ALLOW;
	__u64 key = (__u64)ctx->sk;
	__s64 others = count(key);
	// The expiry is judged here, so it holds even if the command is stopped.
	__u64 now = bpf_ktime_get_boot_ns();
	if (now >= fuse_until)
		return ALLOW;
	if ((fuse_max_open < 0 || others < fuse_max_open) && within_rate(now))
		return ALLOW;
	uncount(key);
	__sync_fetch_and_add(&fuse_refused, 1);
	read_process(flow, (struct task_struct *)bpf_get_current_task());
	emit(flow, FUSED, 0, 0);
	return REFUSE;
}

// In both families, a connect to the unspecified address goes to loopback.

SEC("cgroup/connect4")
int fuse_connect4(struct bpf_sock_addr *ctx)
{
	struct flow flow = {};
	set_ipv4(&flow.to, ctx->user_ip4 ?: bpf_htonl(0x7f000001));
	return judge(ctx, &flow);
}

SEC("cgroup/connect6")
int fuse_connect6(struct bpf_sock_addr *ctx)
{
	struct flow flow = {.to.addr = {ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3]}};
	__u32 *addr = flow.to.addr;
	if (!(addr[0] | addr[1] | addr[3])) {
		if (!addr[2])
			addr[3] = bpf_htonl(1);
		else if (addr[2] == bpf_htonl(0xffff))
			addr[3] = bpf_htonl(0x7f000001);
	}
	return judge(ctx, &flow);
}

// fuse_release also covers a connect that failed before any change of state.
SEC("cgroup/sock_release")
int fuse_release(struct bpf_sock *sk)
{
	uncount((__u64)sk);
	return ALLOW;
}
