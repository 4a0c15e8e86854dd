// The BPF programs. src/vectors.rs says which of them each vector needs. A program's name is also that of its pin, by
// which the next agent replaces it, so the names must not change.
#include "family.h"

// The kernel loads an LSM program only under a licence that it knows to be compatible with its own.
char LICENSE[] SEC("license") = "Dual MIT/GPL";

// ---- Membership ----

static __always_inline bool has_perf_events(struct perf_event_context *context) {
    return context && BPF_CORE_READ(context, nr_events) > 0;
}

// Whether a tracer or a profiler is attached to the task.
static __always_inline bool is_watched(struct task_struct *task) {
    struct task_struct___two_contexts *older = (void *)task;
    if (task->ptrace)
        return 1;
    if (bpf_core_field_exists(older->perf_event_ctxp))
        return has_perf_events(BPF_CORE_READ(older, perf_event_ctxp[0]))
            || has_perf_events(BPF_CORE_READ(older, perf_event_ctxp[1]));
    return bpf_core_field_exists(task->perf_event_ctxp) && has_perf_events(BPF_CORE_READ(task, perf_event_ctxp));
}

// The agent runs this over every task. It marks each thread of the process that was asked for.
SEC("iter/task")
int mark(struct bpf_iter__task *context) {
    struct task_struct *task = context->task;
    if (!task)
        return 0;
    struct mark_request *request = bpf_task_storage_get(&cloudtaser_ask, task->group_leader, 0, 0);
    struct node_state *node = get_node_state();
    __u64 address = (__u64)task;
    if (!request || !node || bpf_map_update_elem(&cloudtaser_task, &address, &request->wanted, 0))
        return 0;
    request->marked_threads++;
    // This is checked after the mark, so that nothing can attach in between.
    request->watched_threads += is_watched(task);
    if (request->wanted.family == AGENT) {
        node->agent_task = (__u64)BPF_CORE_READ(task, group_leader);
        node->denies = request->wanted.denies;
    }
    return 0;
}

// A new thread or process joins the family of the task that makes it.
SEC("lsm/task_alloc")
int BPF_PROG(inherit, struct task_struct *child) {
    struct member *parent = current_member();
    __u64 address = (__u64)child;
    if (!parent) {
        // An earlier task at this address may have left its mark, if the removal failed.
        bpf_map_delete_elem(&cloudtaser_task, &address);
        return 0;
    }
    // If the child cannot be protected, the kernel must not make it.
    if (bpf_map_update_elem(&cloudtaser_task, &address, parent, 0) && parent->denies)
        return -ENOMEM;
    return 0;
}

// Removes the mark of a task that has ended.
SEC("lsm/task_free")
int BPF_PROG(forget, struct task_struct *task) {
    struct node_state *node = get_node_state();
    __u64 address = (__u64)task;
    bpf_map_delete_elem(&cloudtaser_task, &address);
    if (node && node->agent_task == address)
        node->agent_task = 0;
    return 0;
}

// ---- Debuggers and profilers ----

// One hook guards several system calls, and this only picks the name for the report. process_vm_readv has the number
// 310 on x86-64 and 270 on Arm, and process_vm_writev has the next one. pidfd_getfd has 438 on both.
static __always_inline __u32 vector_of_current_syscall(void) {
    void *registers = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());
    struct pt_regs___x86 *x86 = registers;
    struct pt_regs___arm *arm = registers;
    long call = -1, readv_call = 0;
    if (bpf_core_field_exists(x86->orig_ax))
        call = BPF_CORE_READ(x86, orig_ax), readv_call = 310;
    else if (bpf_core_field_exists(arm->syscallno))
        call = BPF_CORE_READ(arm, syscallno), readv_call = 270;
    return call == readv_call ? PROCESS_VM_READV
         : call == readv_call + 1 ? PROCESS_VM_WRITEV
         : call == 438 ? PIDFD_GETFD
         : PTRACE;
}

// The weaker read mode stays open, since `kubectl exec` and nsenter need it. The file hooks below close the files that
// it gives access to.
SEC("lsm/ptrace_access_check")
int BPF_PROG(attach, struct task_struct *target, unsigned int mode) {
    return mode & PTRACE_MODE_ATTACH ? check_task_access(target, vector_of_current_syscall()) : 0;
}

// A protected task may only ask to be traced by a parent of its own family.
SEC("lsm/ptrace_traceme")
int BPF_PROG(trace_me, struct task_struct *parent) {
    struct member *self = current_member(), *tracer = member_of(parent);
    if (!self || (tracer && tracer->family == self->family))
        return 0;
    return decide_attempt(PTRACE, *self, bpf_get_current_pid_tgid() >> 32);
}

// Root's perf_event_open skips the ptrace check, and a sample can hold the stack.
SEC("lsm/perf_event_alloc")
int BPF_PROG(profile, struct perf_event *event) {
    struct task_struct *target = BPF_CORE_READ(event, hw.target);
    return target ? check_task_access(target, PERF_EVENT_OPEN) : 0;
}

// ---- Files ----

static __always_inline __u32 vector_of_proc_file(union name name) {
    if (NAME_IS(name, "mem")) return PROC_MEM;
    if (NAME_IS(name, "environ")) return PROC_ENVIRON;
    if (NAME_IS(name, "maps") || NAME_IS(name, "numa_maps")) return PROC_MAPS;
    if (NAME_IS(name, "smaps")) return PROC_SMAPS;
    if (NAME_IS(name, "pagemap")) return PROC_PAGEMAP;
    if (NAME_IS(name, "auxv")) return PROC_AUXV;
    if (NAME_IS(name, "stack")) return PROC_STACK;
    if (NAME_IS(name, "syscall")) return PROC_SYSCALL;
    if (NAME_IS(name, "kcore")) return PROC_KCORE;
    return NO_VECTOR;
}

// What a file of procfs shows. The task is null if that is all memory, or memory that has lost its owner.
struct exposure {
    __u32 vector;
    struct task_struct *task;
};

// This rests on the file itself, so no mount and no other path to it makes a difference.
static __always_inline struct exposure exposure_of_proc_file(struct file *file) {
    const struct exposure nothing = {NO_VECTOR};
    union name name = {};
    bpf_probe_read_kernel_str(&name, sizeof name, BPF_CORE_READ(file, f_path.dentry, d_name.name));
    __u32 vector = vector_of_proc_file(name);
    if (vector == NO_VECTOR || vector == PROC_KCORE)
        return (struct exposure){vector};

    // The inode is part of a proc_inode. That has the pid, whose list of tasks points into the target's task_struct.
    struct proc_inode *entry =
        (void *)BPF_CORE_READ(file, f_inode) - bpf_core_field_offset(struct proc_inode, vfs_inode);
    void *pid_link = BPF_CORE_READ(entry, pid, tasks[0].first);
    struct mm_struct *memory = BPF_CORE_READ(file, private_data);
    if (pid_link)
        return (struct exposure){vector, pid_link - bpf_core_field_offset(struct task_struct, pid_links)};
    // The thread that the file was opened through has ended. These four files hold the memory and still work.
    bool holds_memory = vector == PROC_MEM || vector == PROC_ENVIRON || vector == PROC_AUXV || vector == PROC_PAGEMAP;
    if (!holds_memory || !bpf_core_field_exists(memory->owner))
        return nothing;
    struct task_struct *owner = BPF_CORE_READ(memory, owner);
    if (owner)
        return (struct exposure){vector, owner};
    // An exec or an exit disowns the memory a moment before it frees it. Nothing then tells whose it was, so
    // the access is denied for as long as the memory is in use.
    return BPF_CORE_READ(memory, mm_users.counter) ? (struct exposure){vector} : nothing;
}

static __always_inline int check_procfs_access(struct file *file) {
    struct exposure exposure = exposure_of_proc_file(file);
    if (exposure.vector == NO_VECTOR)
        return 0;
    if (exposure.vector == PROC_KCORE)
        return check_node_access(PROC_KCORE);
    return exposure.task ? check_task_access(exposure.task, exposure.vector) : -ESRCH;
}

static __always_inline bool is_tmpfs_file(struct inode *inode) {
    return inode->i_sb->s_magic == TMPFS_MAGIC && (inode->i_mode & S_IFMT) == S_IFREG;
}

// The minor numbers are 1 for /dev/mem, 2 for /dev/kmem and 7 for /dev/full.
static __always_inline bool is_memory_device(struct inode *inode, __u32 minor) {
    return (inode->i_mode & S_IFMT) == S_IFCHR && inode->i_rdev == MEMORY_DEVICE(minor);
}

// A member claims a file for its family by writing it under SECRET_FILE_PREFIX of lib/protocol/src/launch.rs.
static __always_inline int claim_if_secret(struct file *file) {
    struct inode *inode = file->f_inode;
    if (!(file->f_mode & FMODE_WRITE) || !is_tmpfs_file(inode))
        return 0;
    union name name = {};
    bpf_probe_read_kernel_str(&name, sizeof "..secret", BPF_CORE_READ(file, f_path.dentry, d_name.name));
    struct member *self = NAME_IS(name, "..secret") ? current_member() : 0;
    // A file that is claimed already keeps its family.
    if (!self || bpf_inode_storage_get(&cloudtaser_file, inode, 0, 0))
        return 0;
    // If the file cannot be protected, the open fails.
    if (!bpf_inode_storage_get(&cloudtaser_file, inode, self, BPF_LOCAL_STORAGE_GET_F_CREATE))
        return self->denies ? -ENOMEM : 0;
    // It also fails if someone has the file open, since no hook would see their reads. This comes after the claim, so
    // that nobody can open it in between. The one writer is this open.
    if (self->denies && (inode->i_readcount.counter > 0 || inode->i_writecount.counter > 1)) {
        bpf_inode_storage_delete(&cloudtaser_file, inode);
        return -EBUSY;
    }
    return 0;
}

// This runs on every open on the node, so an ordinary file costs only a few comparisons.
static __always_inline int check_file_access(struct file *file) {
    struct inode *inode = file->f_inode;
    if (inode->i_sb->s_magic == PROC_SUPER_MAGIC)
        return check_procfs_access(file);
    if (is_tmpfs_file(inode)) {
        struct member *owner = bpf_inode_storage_get(&cloudtaser_file, inode, 0, 0);
        return owner && owner->family != current_family() ? decide_attempt(SECRET_FILE, *owner, 0) : 0;
    }
    // A container cannot even try /dev/mem, so for the canary /dev/full stands in.
    bool is_canary_stand_in = is_memory_device(inode, 7) && current_family() == CANARY;
    if (is_memory_device(inode, 1) || is_memory_device(inode, 2) || is_canary_stand_in)
        return check_node_access(DEV_MEM);
    return 0;
}

SEC("lsm/file_open")
int BPF_PROG(open_file, struct file *file) {
    int fault = claim_if_secret(file);
    if (fault)
        return fault == -EBUSY ? -EBUSY : -ENOMEM;
    return check_file_access(file);
}

// For a descriptor that is passed out of the family.
SEC("lsm/file_receive")
int BPF_PROG(receive_file, struct file *file) { return check_file_access(file); }

// ---- Descriptors that are older than the protection ----

static __always_inline bool would_be_denied(struct task_struct *holder, struct file *file) {
    struct inode *inode = file->f_inode;
    if (inode->i_sb->s_magic != PROC_SUPER_MAGIC)
        return is_memory_device(inode, 1) || is_memory_device(inode, 2);
    struct exposure exposure = exposure_of_proc_file(file);
    if (!exposure.task)
        return exposure.vector != NO_VECTOR;
    struct member *target = member_of(exposure.task);
    if (!target)
        return 0;
    struct member *own = member_of(holder);
    return !own || own->family != target->family;
}

// The agent runs this over every open file on the node. It writes a byte for each that its holder could not open now.
SEC("iter/task_file")
int find_held(struct bpf_iter__task_file *context) {
    struct task_struct *holder = context->task;
    struct file *file = context->file;
    char found = 1;
    if (holder && file && would_be_denied(holder, file))
        bpf_seq_write(context->meta->seq, &found, sizeof found);
    return 0;
}

// These three would run on every read and write on the node, so they are only attached while there is such a file.
SEC("lsm/file_permission")
int BPF_PROG(use_file, struct file *file) { return check_file_access(file); }

SEC("lsm/file_ioctl")
int BPF_PROG(query_file, struct file *file) { return check_file_access(file); }

SEC("lsm/mmap_file")
int BPF_PROG(map_file, struct file *file) { return file ? check_file_access(file) : 0; }

// ---- Core dumps ----
// The kernel has no hook for them, so each way out is closed: a file, a socket, and a helper's pipe.

// Returns null unless the current task is protected and is dumping core.
static __always_inline struct member *dumping_member(void) {
    return bpf_get_current_task_btf()->flags & PF_DUMPCORE ? current_member() : 0;
}

static __always_inline int check_core_dump(void) {
    struct member *self = dumping_member();
    return self ? decide_attempt(CORE_DUMP, *self, bpf_get_current_pid_tgid() >> 32) : 0;
}

// The kernel always makes a new file for a dump. The agent's container may have no place for one, so for the canary a
// file with the prefix in src/self_test.rs stands in.
SEC("lsm/inode_create")
int BPF_PROG(dump_to_file, struct inode *folder, struct dentry *entry) {
    union name name = {};
    bpf_probe_read_kernel_str(&name, sizeof "..core", BPF_CORE_READ(entry, d_name.name));
    if (NAME_IS(name, "..core") && current_family() == CANARY)
        return check_node_access(CORE_DUMP);
    return check_core_dump();
}

SEC("lsm/unix_stream_connect")
int BPF_PROG(dump_to_socket) { return check_core_dump(); }

// A kernel thread starts the helper, and not the task that dumps, so a denial has to be handed on twice. First
// ask_for_helper notes the request's address in this map. Then start_helper moves the note to the helper's task, and
// dump_to_helper denies that task's exec.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 4096);
    __type(key, __u64);
    __type(value, __u64);
} cloudtaser_dump SEC(".maps");

// The helpers' tasks whose exec is to be denied.
struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, __u64);
} cloudtaser_pipe SEC(".maps");

SEC("fentry/call_usermodehelper_exec")
int BPF_PROG(ask_for_helper, void *request) {
    __u64 address = (__u64)request, denied = 1;
    if (check_core_dump())
        bpf_map_update_elem(&cloudtaser_dump, &address, &denied, 0);
    else
        bpf_map_delete_elem(&cloudtaser_dump, &address);
    return 0;
}

SEC("fentry/call_usermodehelper_exec_async")
int BPF_PROG(start_helper, void *request) {
    __u64 address = (__u64)request;
    if (!bpf_map_delete_elem(&cloudtaser_dump, &address))
        bpf_task_storage_get(&cloudtaser_pipe, bpf_get_current_task_btf(), 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
    return 0;
}

SEC("lsm/bprm_check_security")
int BPF_PROG(dump_to_helper) {
    if (bpf_task_storage_get(&cloudtaser_pipe, bpf_get_current_task_btf(), 0, 0))
        return -EACCES;
    return 0;
}

// ---- The maps themselves ----

// A new agent may take over, but only once the last one has ended.
static __always_inline bool is_next_agent(void) {
    struct node_state *node = get_node_state();
    struct task_struct *agent = node ? (void *)node->agent_task : 0;
    union name name = {};
    bpf_get_current_comm(&name, sizeof name);
    return NAME_IS(name, "cloudtaser-node") && (!agent || BPF_CORE_READ(agent, flags) & PF_EXITING);
}

// Even a read-only descriptor is denied, since a BPF program can write through it. The error is "no such map", which
// tools that list every map skip.
SEC("lsm/bpf_map")
int BPF_PROG(open_map, struct bpf_map *map) {
    union name name = {};
    bpf_core_read_str(&name, sizeof "cloudtaser_", &map->name);
    if (!NAME_IS(name, "cloudtaser_") || current_family() == AGENT || is_next_agent())
        return 0;
    if (check_node_access(AGENT_MAPS))
        return -ENOENT;
    return 0;
}
