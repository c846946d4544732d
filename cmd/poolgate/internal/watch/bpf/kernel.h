// The fields of the kernel's structures that watch.c reads. The loader finds
// their real offsets by name, in the running kernel's BTF.

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

enum { AF_INET = 2, AF_INET6 = 10, SOCK_STREAM = 1, IPPROTO_TCP = 6, SOCK_NOSPACE = 2 };

enum {
	ESTABLISHED = 1, SYN_SENT, SYN_RECV, FIN_WAIT1, FIN_WAIT2, TIME_WAIT,
	CLOSE, CLOSE_WAIT, LAST_ACK, LISTEN, CLOSING, NEW_SYN_RECV,
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct in6_addr {
	union { __u32 u6_addr32[4]; } in6_u;
};

struct ns_common { unsigned int inum; };
struct net { struct ns_common ns; };
struct kernfs_node { __u64 id; };

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};

struct sock_cgroup_data { struct cgroup *cgroup; };

struct sock_common {
	__u32 skc_daddr, skc_rcv_saddr;
	__u16 skc_dport, skc_num;
	unsigned short skc_family;
	unsigned char skc_state;
	struct { struct net *net; } skc_net;
	struct in6_addr skc_v6_daddr, skc_v6_rcv_saddr;
};

struct sock {
	struct sock_common __sk_common;
	struct { int counter; } sk_drops;
	int sk_err, sk_wmem_queued;
	__u16 sk_type, sk_protocol;
	__u32 sk_ack_backlog, sk_max_ack_backlog;
	struct sock_cgroup_data sk_cgrp_data;
};

struct inet_sock { __u16 inet_sport; };

struct socket {
	unsigned long flags;
	struct sock *sk;
};

struct inode { unsigned long i_ino; };
struct file { struct inode *f_inode; };

struct task_struct {
	int tgid;
	struct task_struct *group_leader;
	char comm[16];
};

struct bpf_iter_meta { struct seq_file *seq; };

struct bpf_iter__task_file {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
	struct file *file;
};

struct bpf_iter__tcp {
	struct bpf_iter_meta *meta;
	struct sock_common *sk_common;
};

#pragma clang attribute pop
