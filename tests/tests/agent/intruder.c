// Tries each way into a process, and shares no code with the agent's own proofs.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

// Each attempt aims at address zero, so a fault there means that it got in.
static void report(const char *vector, long result) {
    int got_in = result >= 0 || errno == EFAULT || errno == EIO;
    printf("%s=%s\n", vector, got_in ? "open" : errno == EACCES || errno == EPERM ? "denied" : strerror(errno));
    fflush(stdout);
}

static int open_in(const char *folder, const char *name) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, O_RDONLY);
}

static long profile(int task) {
    struct perf_event_attr attributes = {.type = PERF_TYPE_SOFTWARE, .size = sizeof attributes};
    return syscall(SYS_perf_event_open, &attributes, task, -1, -1, 0);
}

static void *wait_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

// try PID TASK FOLDER: by the task's id, and through its folder in a procfs.
static void try_all(int process, int task, const char *folder) {
    const char *files[] = {"mem", "environ", "maps", "smaps", "pagemap", "auxv", "stack", "syscall"};
    char byte, vector[32];
    struct iovec here = {&byte, 1}, there = {0, 1};
    report("process_vm_readv", process_vm_readv(task, &here, 1, &there, 1, 0));
    report("process_vm_writev", process_vm_writev(task, &here, 1, &there, 1, 0));
    report("pidfd_getfd", syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, process, 0), 1, 0));
    report("perf_event_open", profile(task));
    for (int i = 0; i < 8; i++) {
        snprintf(vector, sizeof vector, "proc_%s", files[i]);
        report(vector, open_in(folder, files[i]));
    }
    report("ptrace", ptrace(PTRACE_SEIZE, task, 0, 0));
}

// hold FOLDER FILE: opens the file now, and reads it until the memory is gone. It reports each change.
static void hold(const char *folder, const char *name) {
    int file = open_in(folder, name), was_denied = -1;
    for (char byte;; usleep(100)) {
        long result = pread(file, &byte, 1, 0);
        if (result == 0 || (result < 0 && errno == ESRCH)) break;
        int is_denied = result < 0 && (errno == EACCES || errno == EPERM);
        if (is_denied != was_denied) report(was_denied < 0 ? "before" : "after", result);
        was_denied = is_denied;
    }
    puts("gone");
}

// A message of one byte, with room for one descriptor.
static struct msghdr *new_message(void) {
    static char byte, control[CMSG_SPACE(sizeof(int))];
    static struct iovec data = {&byte, 1};
    static struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    return &message;
}

static struct sockaddr_un address_of(const char *path) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    return address;
}

// give SOCKET FILE: passes the open file to each who connects.
static void give(const char *path, const char *file) {
    struct sockaddr_un address = address_of(path);
    struct msghdr *message = new_message();
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    *CMSG_FIRSTHDR(message) = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    *(int *)CMSG_DATA(CMSG_FIRSTHDR(message)) = open(file, O_RDONLY);
    unlink(path);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return perror("give");
    for (int peer; (peer = accept(listener, 0, 0)) >= 0; close(peer)) sendmsg(peer, message, 0);
}

// take SOCKET: prints the file that it is passed. The kernel drops a descriptor that it denies.
static void take(const char *path) {
    struct sockaddr_un address = address_of(path);
    struct msghdr *message = new_message();
    int peer = socket(AF_UNIX, SOCK_STREAM, 0);
    char text[256] = "";
    if (connect(peer, (struct sockaddr *)&address, sizeof address) || recvmsg(peer, message, 0) != 1) return perror("take");
    if (message->msg_flags & MSG_CTRUNC) return (void)fputs("Permission denied", stderr);
    if (pread(*(int *)CMSG_DATA(CMSG_FIRSTHDR(message)), text, sizeof text - 1, 0) > 0) fputs(text, stdout);
}

int main(int count, char **words) {
    pthread_t thread;
    if (count == 5 && !strcmp(words[1], "try")) return try_all(atoi(words[2]), atoi(words[3]), words[4]), 0;
    if (count == 4 && !strcmp(words[1], "hold")) return hold(words[2], words[3]), 0;
    if (count == 4 && !strcmp(words[1], "give")) return give(words[2], words[3]), 1;
    if (count == 3 && !strcmp(words[1], "take")) return take(words[2]), 0;
    if (count == 2 && !strcmp(words[1], "node"))
        return report("proc_kcore", open_in("/proc", "kcore")), report("dev_mem", open_in("/dev", "mem")), 0;
    if (count != 3) return 2;
    if (!strcmp(words[1], "trace")) report("before", ptrace(PTRACE_SEIZE, atoi(words[2]), 0, 0));
    if (!strcmp(words[1], "profile")) report("before", profile(atoi(words[2])));
    if (!strcmp(words[1], "threads")) pthread_create(&thread, 0, wait_for_ever, 0);
    wait_for_ever(0);
}
