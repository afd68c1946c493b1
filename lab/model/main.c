// Runs a command over a model of the kernel's RDMA interface and of four mlx5 cards or EFA devices.
//
//   model COMMAND [ARGUMENT...]
//
// This process is the kernel and the cards. It is the command's parent, which lets it reach the memory of the command
// and of all its descendants. preload.so must lie beside it.
#include <arpa/inet.h>
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

char model_folder[64];
struct shared_pages *shared_pages;

// The descriptors that are not a program's. Their addresses stand for them in epoll.
static int calls, orders, signals;

static void remove_folder(void) { remove_tree(model_folder); }

static void create_folder(void) {
    char path[PATH_MAX];
    // It is in memory, and its path is short enough for a socket's.
    strcpy(model_folder, "/dev/shm/rdma-model.XXXXXX");
    if (!mkdtemp(model_folder)) die("cannot create a folder in /dev/shm: %m");
    atexit(remove_folder);
    snprintf(path, sizeof path, "%s/shared", model_folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof *shared_pages) < 0) die("cannot create %s: %m", path);
    shared_pages = mmap(NULL, sizeof *shared_pages, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared_pages == MAP_FAILED) die("cannot map %s: %m", path);
    close(fd);
}

static int listen_at(const char *name, int type) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", model_folder, name);
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
    // Each call then comes with its sender's process id, which after a fork is not that of the opener.
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || listen(fd, SOMAXCONN) < 0) {
        die("cannot listen on %s: %m", address.sun_path);
    }
    return fd;
}

static void set_environment(void) {
    char program[PATH_MAX] = {0}, addresses[2][INET_ADDRSTRLEN], *value;
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) die("cannot find its own program: %m");
    setenv("RDMA_VERBS_MODEL_PROGRAM", program, 1);
    // Under another model the library is there already.
    if (!getenv(FOLDER_VARIABLE)) {
        if (asprintf(&value, "%s %s/preload.so", getenv("LD_PRELOAD") ?: "", dirname(program)) < 0) die("%m");
        setenv("LD_PRELOAD", value, 1);
    }
    setenv(FOLDER_VARIABLE, model_folder, 1);
    for (int at = 0; at < 2; at++) inet_ntop(AF_INET, &devices[at].ipv4.s6_addr[12], addresses[at], INET_ADDRSTRLEN);
    if (asprintf(&value, "%s=%s,%s=%s", devices[0].name, addresses[0], devices[1].name, addresses[1]) < 0) die("%m");
    setenv("RDMA_VERBS_DEVICES", value, 1);
}

static pid_t start(char **command, const sigset_t *blocked) {
    pid_t child = fork();
    if (child < 0) die("cannot start a process: %m");
    if (child > 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_UNBLOCK, blocked, NULL);
    lift_locked_memory_limit();
    execvp(command[0], command);
    int status = errno == ENOENT ? 127 : 126;
    fprintf(stderr, "model: cannot run %s: %m\n", command[0]);
    _exit(status);
}

// Passes a signal on to the command. Returns the command's exit status, or -1 while it runs.
static int handle_signal(pid_t command) {
    struct signalfd_siginfo signal;
    int status, ended = -1;
    if (read(signals, &signal, sizeof signal) != sizeof signal) die("cannot read a signal: %m");
    // A terminal's signals reach the command by themselves.
    if (signal.ssi_signo != SIGCHLD && signal.ssi_code != SI_KERNEL) kill(command, signal.ssi_signo);
    for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (child == command) ended = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return ended;
}

// No doorbell wakes this process, so it looks again the sooner, the less time has passed since it last had work.
static void rest(int epoll, uint64_t idle) {
    uint64_t longest = idle < 100 * MILLISECOND ? MILLISECOND : 4 * MILLISECOND;
    struct timespec pause = {.tv_nsec = MIN(20 * MICROSECOND + idle / 4, longest)};
    ppoll(&(struct pollfd){.fd = epoll, .events = POLLIN}, 1, processes.count ? &pause : NULL, NULL);
}

// A card has seen a doorbell before the program can make a call, so a round comes before each. With hundreds of queues
// an idle round takes longer than many calls, and then such rounds get only a share of the time.
static bool run_cards(void) {
    static uint64_t next_round;
    uint64_t start = now();
    if (start < next_round) return false;
    bool worked = card_run();
    uint32_t queues = 0;
    for (int number = 0; number < DEVICES; number++) queues += devices[number].qps.count;
    next_round = worked || queues < 256 ? 0 : start + MIN(4 * (now() - start), MILLISECOND);
    return worked;
}

static int serve(pid_t command) {
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    int *const own[] = {&calls, &orders, &signals};
    for (size_t at = 0; at < COUNT(own); at++) {
        struct epoll_event wanted = {EPOLLIN, {.ptr = own[at]}};
        if (epoll_ctl(epoll, EPOLL_CTL_ADD, *own[at], &wanted) < 0) die("cannot watch a descriptor: %m");
    }
    for (uint64_t last_work = now();;) {
        static struct epoll_event ready[4096];
        int count = epoll_wait(epoll, ready, COUNT(ready), 0), status;
        // A kernel frees a file's objects before close returns, so those go before any later call.
        for (int at = 0; at < count; at++) {
            if (ready[at].events & EPOLLHUP) file_close(ready[at].data.ptr);
        }
        bool worked = run_cards();
        for (int at = 0; at < count; at++) {
            void *source = ready[at].data.ptr;
            if (ready[at].events & EPOLLHUP) continue;
            if (source == &calls) file_accept(calls, epoll);
            else if (source == &orders) orders_serve(orders);
            else if (source != &signals) file_serve(source);
            else if ((status = handle_signal(command)) >= 0) return status;
        }
        if (cm_run() || worked || count > 0) last_work = now();
        if (!worked) rest(epoll, now() - last_work);
    }
}

int main(int argc, char **argv) {
    if (argc < 2) die("name a command to run");
    create_folder();
    devices_create();
    sysfs_create();
    calls = listen_at("calls", SOCK_SEQPACKET);
    orders = listen_at("orders", SOCK_STREAM);
    set_environment();

    sigset_t blocked;
    const int handled[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    sigemptyset(&blocked);
    for (size_t at = 0; at < COUNT(handled); at++) sigaddset(&blocked, handled[at]);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    // Orphans stay descendants, and so within reach.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);
    pid_t command = start(argv + 1, &blocked);

    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_TIMERSLACK, 1);
    int status = serve(command);
    // Programs that still use a device end with the model.
    FOR_EACH(struct process, process, &processes) {
        if (waitpid(process->pid, NULL, WNOHANG) == 0) kill(process->pid, SIGKILL);
    }
    if (violations) fprintf(stderr, "model: FAILED: a program did what no card would accept\n");
    return status ?: violations > 0;
}
