// The few kernel types that the programs read. Only the names matter, since libbpf looks up each field's offset in
// the running kernel.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32, __wsum;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;
typedef _Bool bool;

#define BPF_MAP_TYPE_HASH 1
#define BPF_MAP_TYPE_ARRAY 2
#define BPF_MAP_TYPE_LRU_HASH 9
#define BPF_MAP_TYPE_RINGBUF 27
#define BPF_MAP_TYPE_INODE_STORAGE 28
#define BPF_MAP_TYPE_TASK_STORAGE 29
#define BPF_F_NO_PREALLOC 1
#define BPF_LOCAL_STORAGE_GET_F_CREATE 1

#define ENOENT 2
#define ESRCH 3
#define ENOMEM 12
#define EACCES 13
#define EBUSY 16
#define PF_EXITING 0x4
#define PF_DUMPCORE 0x200
#define PTRACE_MODE_ATTACH 0x2
#define PROC_SUPER_MAGIC 0x9fa0
#define TMPFS_MAGIC 0x01021994
#define FMODE_WRITE 0x2
#define S_IFMT 0170000
#define S_IFREG 0100000
#define S_IFCHR 0020000
#define MEMORY_DEVICE(minor) (1 << 20 | (minor))

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct hlist_node {
    struct hlist_node *next;
};
struct hlist_head {
    struct hlist_node *first;
};
struct pid {
    struct hlist_head tasks[1];
};
struct perf_event_context {
    int nr_events;
};
struct task_struct {
    unsigned int flags, ptrace;
    int tgid;
    struct task_struct *group_leader;
    struct hlist_node pid_links[1];
    struct perf_event_context *perf_event_ctxp;
};
// Before Linux 6.2, hardware and software events have a context each.
struct task_struct___two_contexts {
    struct perf_event_context *perf_event_ctxp[2];
};
typedef struct {
    int counter;
} atomic_t;
struct mm_struct {
    atomic_t mm_users;
    struct task_struct *owner;
};
struct pt_regs___x86 {
    unsigned long orig_ax;
};
struct pt_regs___arm {
    int syscallno;
};

struct super_block {
    unsigned long s_magic;
};
struct inode {
    __u16 i_mode;
    __u32 i_rdev;
    struct super_block *i_sb;
    atomic_t i_readcount, i_writecount;
};
struct proc_inode {
    struct pid *pid;
    struct inode vfs_inode;
};
struct qstr {
    const unsigned char *name;
};
struct dentry {
    struct qstr d_name;
};
struct path {
    struct dentry *dentry;
};
struct file {
    unsigned int f_mode;
    struct path f_path;
    struct inode *f_inode;
    void *private_data;
};

struct hw_perf_event {
    struct task_struct *target;
};
struct perf_event {
    struct hw_perf_event hw;
};
struct bpf_map {
    char name[16];
};
struct bpf_iter__task {
    struct task_struct *task;
};
struct bpf_iter_meta {
    struct seq_file *seq;
};
struct bpf_iter__task_file {
    struct bpf_iter_meta *meta;
    struct task_struct *task;
    struct file *file;
};

#pragma clang attribute pop
