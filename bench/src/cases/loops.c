// loops time SECONDS [PORT]: prints the cost of one open, read, write and fork, and of one HTTP request to 127.0.0.1:PORT.
// loops NAME COUNT: repeats one of those.
//
// The emulator's speed changes from one moment to the next. So a cost is in empty system calls, timed just beside it.
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PATH "/etc/nginx/nginx.conf"
#define MOST_BATCHES 1000

static int file, scratch, server;
static char buffer[4096];

static int do_nothing(void) { return getppid() >= 0; }

static int open_a_file(void) { return close(open(PATH, O_RDONLY)) == 0; }

static int read_a_file(void) { return pread(file, buffer, sizeof buffer, 0) > 0; }

static int write_a_file(void) { return pwrite(scratch, buffer, 256, 0) > 0; }

static int fork_a_child(void) {
    pid_t child = fork();
    if (child == 0) _exit(0);
    return waitpid(child, NULL, 0) > 0;
}

static int ask_the_server(void) {
    static const char request[] = "GET /page HTTP/1.1\r\nHost: bench\r\n\r\n";
    // The answer is one small write, and ends with the page.
    ssize_t length = write(server, request, sizeof request - 1) > 0 ? read(server, buffer, sizeof buffer) : 0;
    return length > 8 && memcmp(buffer + length - 8, "welcome\n", 8) == 0;
}

// A batch takes about two milliseconds.
static const struct operation {
    const char *name;
    int (*once)(void);
    int batch;
} OPERATIONS[] = {
    {"open", open_a_file, 50},  {"read", read_a_file, 400},     {"write", write_a_file, 200},
    {"fork", fork_a_child, 1}, {"request", ask_the_server, 5},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double seconds_of_one(int (*once)(void), int count) {
    double started = now();
    for (int done = 0; done < count; done++)
        if (!once()) perror("loops"), exit(1);
    return (now() - started) / count;
}

static int compare(const void *left, const void *right) { return *(double *)left > *(double *)right ? 1 : -1; }

// The median leaves out the batches that the kubelet has interrupted.
static void measure(struct operation operation, double seconds) {
    double started = now(), costs[MOST_BATCHES];
    int count = 0;
    do {
        double empty_call = seconds_of_one(do_nothing, 1000);
        costs[count++] = seconds_of_one(operation.once, operation.batch) / empty_call;
    } while (count < MOST_BATCHES && now() - started < seconds);
    qsort(costs, count, sizeof *costs, compare);
    printf("%s %f\n", operation.name, costs[count / 2]);
    fflush(stdout);
}

int main(int count, char **words) {
    if (count < 3) return 2;
    file = open(PATH, O_RDONLY), scratch = open("scratch", O_WRONLY | O_CREAT, 0600);
    if (count == 4) {
        struct sockaddr_in address = {AF_INET, htons(atoi(words[3])), {htonl(INADDR_LOOPBACK)}};
        server = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(server, (struct sockaddr *)&address, sizeof address)) return perror("connect"), 1;
    }
    for (size_t index = 0; index < sizeof OPERATIONS / sizeof *OPERATIONS; index++) {
        struct operation operation = OPERATIONS[index];
        if (!strcmp(words[1], operation.name)) seconds_of_one(operation.once, atoi(words[2]));
        if (!strcmp(words[1], "time") && (server || operation.once != ask_the_server)) measure(operation, atof(words[2]));
    }
}
