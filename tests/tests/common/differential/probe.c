// Prints what it can observe, as lines of GROUP.NAME=VALUE. Lines of one name are compared together.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static char *content(const char *path) {
    static char text[1 << 16];
    int file = open(path, O_RDONLY);
    ssize_t length = 0, got;
    if (file < 0)
        return strerror(errno);
    while ((got = read(file, text + length, sizeof text - 1 - length)) > 0)
        length += got;
    close(file);
    for (ssize_t at = 0; at < length; at++)
        text[at] = text[at] ? text[at] : ' ';
    text[length] = 0;
    return text;
}

static char *outcome(int result) { return result < 0 ? strerror(errno) : "works"; }

// A version's name has the time and a random number.
static char *timeless(char *name) {
    int year, length = 0;
    sscanf(name, "..%4d_%*2d_%*2d_%*2d_%*2d_%*2d.%*u%n", &year, &length);
    return length && !name[length] ? "..VERSION" : name;
}

static int compare(const void *one, const void *other) { return strcmp(*(char **)one, *(char **)other); }

static void status(const char *name, const char *fields) {
    for (char *line = strtok(content("/proc/self/status"), "\n"); line; line = strtok(0, "\n")) {
        char field[64];
        snprintf(field, sizeof field, " %.*s ", (int)strcspn(line, ":"), line);
        if (strstr(fields, field))
            printf("process.%s=%s\n", name, line);
    }
}

static void inherited(char **words) {
    status("identity", " Uid Gid Groups ");
    status("umask", " Umask ");
    status("capabilities", " CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp ");
    status("signal_state", " SigPnd ShdPnd SigBlk SigIgn SigCgt ");
    status("scheduling", " Cpus_allowed Threads TracerPid ");
    printf("process.scheduling=%d %s", getpriority(PRIO_PROCESS, 0), content("/proc/self/oom_score_adj"));
    for (char *line = strtok(content("/proc/self/limits"), "\n"); line; line = strtok(0, "\n"))
        printf("process.limits=%s\n", line);
    int death_signal, subreaper;
    struct itimerval timer;
    stack_t stack;
    prctl(PR_GET_PDEATHSIG, &death_signal), prctl(PR_GET_CHILD_SUBREAPER, &subreaper);
    getitimer(ITIMER_REAL, &timer), sigaltstack(0, &stack);
    printf("process.settings=%d %d %d %d %d %d %ld %d\n", death_signal, subreaper, prctl(PR_GET_DUMPABLE),
           prctl(PR_GET_SECUREBITS), prctl(PR_GET_TIMERSLACK), personality(~0u), timer.it_value.tv_sec, stack.ss_flags);
    printf("process.command=%s in %s, as %s", words[0], getcwd(0, 0), content("/proc/self/comm"));
    printf("process.command=%s\n", content("/proc/self/cmdline"));
    for (int file = 0; file < 1024; file++) {
        struct stat about;
        if (!fstat(file, &about))
            printf("process.descriptors=%d: kind %o, flags %o\n", file, about.st_mode & S_IFMT, fcntl(file, F_GETFL));
    }
    int count = 0;
    while (environ[count])
        count++;
    qsort(environ, count, sizeof *environ, compare);
    for (int index = 0; index < count; index++)
        printf("process.variables=%s\n", environ[index]);
    for (char *line = strtok(content("/proc/self/mounts"), "\n"); line; line = strtok(0, "\n"))
        printf("process.mounts=%.*s\n", (int)strcspn(strchr(line, ' ') + 1, " "), strchr(line, ' ') + 1);
}

static void family(void) {
    pid_t self = getpid();
    printf("process.id=%d, parent %s\n", self == 1, getppid() ? "inside" : "outside");
    printf("process.session=leads group %d, session %d\n", getpgrp() == self, getsid(0) == self);
    printf("process.children=%s\n", waitpid(-1, 0, WNOHANG) < 0 ? strerror(errno) : "has one");

    // The runtime's own processes, for a probe, have a parent outside.
    int others = 0;
    DIR *all = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(all));) {
        char path[300];
        snprintf(path, sizeof path, "/proc/%s/stat", entry->d_name);
        char *state = atoi(entry->d_name) && atoi(entry->d_name) != self ? strrchr(content(path), ')') : 0;
        others += state && atoi(state + 4) != 0;
    }
    closedir(all);
    printf("process.neighbours=%d\n", others);

    int ends[2];
    pid_t adopter;
    fflush(stdout), pipe(ends);
    if (!fork()) {
        pid_t parent = getpid();
        if (!fork()) {
            while ((adopter = getppid()) == parent)
                usleep(1000);
            write(ends[1], &adopter, sizeof adopter);
        }
        _exit(0);
    }
    read(ends[0], &adopter, sizeof adopter);
    printf("process.orphans=come to the app %d\n", adopter == self);

    printf("process.first=is the app %d", !strncmp(content("/proc/1/cmdline"), "/probe", 6));
    printf(", has the variable %d\n", !!strstr(content("/proc/1/environ"), "PW="));
    fflush(stdout);
    int log = open("/proc/1/fd/1", O_WRONLY);
    dprintf(log < 0 ? 1 : log, "process.log=%s\n", outcome(log));

    struct sockaddr_in address = {AF_INET, htons(80 + atoi(getenv("NUMBER")))};
    printf("process.low_port=%s\n", outcome(bind(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address)));
}

static void folder(const char *path) {
    struct dirent **names;
    struct stat about;
    struct statfs volume;
    chdir(path), stat(".", &about), statfs(".", &volume);
    printf("files.folder=%d:%d %o on %lx\n", about.st_uid, about.st_gid, about.st_mode, volume.f_type);
    for (int index = 0, count = scandir(".", &names, 0, alphasort); index < count; index++) {
        char *name = names[index]->d_name, target[256] = "";
        if (!strcmp(name, ".") || !strcmp(name, ".."))
            continue;
        lstat(name, &about), readlink(name, target, sizeof target - 1);
        printf("files.listing=%s, kind %o -> %s\n", timeless(name), about.st_mode & S_IFMT, timeless(target));
        stat(name, &about);
        printf("files.owner=%s %d\n", timeless(name), about.st_uid);
        printf("files.group=%s %d\n", timeless(name), about.st_gid);
        printf("files.mode=%s %o\n", timeless(name), about.st_mode);
        if (S_ISREG(about.st_mode))
            printf("files.content=%s, %ld bytes, %ld links: %s\n", name, about.st_size, about.st_nlink, content(name));
    }
    printf("files.writing=%s\n", outcome(open("new", O_WRONLY | O_CREAT, 0600)));
    printf("files.writing=%s\n", outcome(unlink("key")));
    fflush(stdout);
    system("echo files.copy=$(cp -R . /work/$NUMBER && cd /work/$NUMBER && cat key ..data/key; readlink key)");
}

static void default_folder(const char *path) {
    struct stat about;
    chdir(path), stat("key", &about);
    printf("files.default_mode=%o\n", about.st_mode);
    printf("files.default_writing=%s\n", outcome(open("new", O_WRONLY | O_CREAT, 0600)));
}

static volatile sig_atomic_t caught[NSIG];

// Whoever sends them waits for each mark.
static void note(int number) {
    char mark[] = "/dev/shm/caught-A-00";
    mark[16] += atoi(getenv("NUMBER")), mark[18] += number / 10, mark[19] += number % 10;
    caught[number]++;
    close(open(mark, O_WRONLY | O_CREAT, 0644));
}

static void signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, note);
    printf("ready\n"), fflush(stdout);
    while (!caught[SIGRTMAX])
        usleep(10000);
    for (int number = 1; number < NSIG; number++)
        printf("signals.caught=%d: %d\n", number, caught[number]);
}

// As a library does that watches the folder, and one that watches the file and adds its watch again.
static void rotations(int count) {
    int events = inotify_init();
    int changes = IN_CREATE | IN_DELETE | IN_MOVE | IN_MODIFY | IN_CLOSE_WRITE | IN_DELETE_SELF;
    int of_the_folder = inotify_add_watch(events, "/secrets", changes);
    signal(SIGHUP, SIG_IGN);
    for (int round = 0; round < count; round++) {
        inotify_add_watch(events, "/secrets/key", changes | IN_ATTRIB);
        printf("watching %d\n", round), fflush(stdout);
        for (int has_ended = 0; !has_ended;) {
            char all[4096] __attribute__((aligned(8)));
            ssize_t length = read(events, all, sizeof all);
            for (struct inotify_event *event = (void *)all; (char *)event < all + length; event = (void *)(event->name + event->len)) {
                if (event->wd == of_the_folder)
                    printf("rotation.of_the_folder=%x %s\n", event->mask, timeless(event->name));
                else
                    printf("rotation.of_the_file=%x, then %s\n", event->mask, content("/secrets/key"));
                has_ended |= event->mask == (IN_DELETE | IN_ISDIR);
            }
        }
    }
}

// What a stop does to each kind of app. The last words go where the pod's status shows them.
static int end(const char *how) {
    FILE *last_words = fopen("/dev/termination-log", "w");
    sigset_t term;
    sigemptyset(&term), sigaddset(&term, SIGTERM), setbuf(last_words, 0);
    if (!strcmp(how, "exits"))
        return 42;
    if (!strcmp(how, "crashes"))
        *(volatile int *)0 = 0;
    if (!strcmp(how, "signals-itself"))
        return kill(getpid(), SIGTERM), 7;
    if (!strcmp(how, "changes-user") && setuid(1000))
        return 1;

    // It has no handler, so a TERM would end it.
    if (!fork())
        for (;; usleep(100000))
            ;
    if (!strcmp(how, "handles") || !strcmp(how, "changes-user"))
        signal(SIGTERM, note);
    if (!strcmp(how, "waits"))
        sigprocmask(SIG_BLOCK, &term, 0);
    printf("ready\n"), fflush(stdout);
    if (!strcmp(how, "waits"))
        sigwaitinfo(&term, 0);
    else if (!strcmp(how, "spins"))
        for (nice(19);;)
            ;
    else
        pause();
    usleep(200000);
    fprintf(last_words, "told to stop, and the worker %s", waitpid(-1, 0, WNOHANG) ? "has ended" : "goes on");
    return 3;
}

int main(int count, char **words) {
    char *job = count > 1 ? words[1] : "";
    if (!strcmp(job, "end"))
        return end(words[2]);
    if (!strcmp(job, "hook")) {
        // runc reports a start just before it executes the app. Until then the log's descriptor is closed to others.
        while (!strncmp(content("/proc/1/comm"), "runc:", 5))
            usleep(1000);
        int log = open("/proc/1/fd/1", O_WRONLY);
        dprintf(log, "hooks.%s=%s as %d:%d in %s, session %d\n", words[2], getenv("PW"), getuid(), getgid(), getcwd(0, 0), getsid(0) == getpid());
        return log < 0;
    }
    if (!strcmp(job, "look"))
        inherited(words), family(), folder("/secrets"), default_folder("/keys");
    if (!strcmp(job, "signals"))
        signals();
    if (!strcmp(job, "rotations"))
        rotations(3);
    printf("done\n"), fflush(stdout);
    for (;;)
        pause();
}
