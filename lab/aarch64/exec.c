// A preloaded library that starts aarch64 programs through the emulator, as binfmt_misc would, but without root.
//
// scripts/aarch64 compiles it for both processors, and defines EMULATOR as the emulator's path.
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A name without a slash is one of the machine's own programs.
static bool is_aarch64(const char *path) {
    Elf64_Ehdr header;
    int fd = strchr(path, '/') ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) return false;
    bool is_whole = pread(fd, &header, sizeof header, 0) == sizeof header;
    close(fd);
    return is_whole && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 && header.e_machine == EM_AARCH64;
}

static size_t count(char *const *words) {
    size_t found = 0;
    while (words[found]) found++;
    return found;
}

// Defines the C library's function `name`, whose parameters include `path` and `words`. It runs between fork and exec,
// so it does not allocate.
#define THROUGH_EMULATOR(name, parameters, arguments)                                      \
    static typeof(&name) real_##name;                                                      \
    __attribute__((constructor)) static void find_##name(void) {                           \
        real_##name = dlsym(RTLD_NEXT, #name);                                             \
    }                                                                                      \
    int name parameters {                                                                  \
        char *longer[count(words) + 4];                                                    \
        if (words[0] && is_aarch64(path)) {                                                \
            memcpy(longer, (const char *[]){EMULATOR, "-0", words[0], path}, 4 * sizeof *longer); \
            memcpy(longer + 4, words + 1, count(words) * sizeof *longer);                  \
            path = EMULATOR, words = longer;                                               \
        }                                                                                  \
        return real_##name arguments;                                                      \
    }

THROUGH_EMULATOR(execve, (const char *path, char *const words[], char *const variables[]), (path, words, variables))
THROUGH_EMULATOR(execv, (const char *path, char *const words[]), (path, words))
THROUGH_EMULATOR(execvp, (const char *path, char *const words[]), (path, words))
THROUGH_EMULATOR(posix_spawnp,
                 (pid_t * pid, const char *path, const posix_spawn_file_actions_t *actions,
                  const posix_spawnattr_t *attributes, char *const words[], char *const variables[]),
                 (pid, path, actions, attributes, words, variables))

#ifndef __aarch64__
// The model runs natively, and stands for the kernel of the emulated programs. So it takes their page size.
int getpagesize(void) {
    const char *emulated = strcmp(program_invocation_short_name, "model") == 0 ? getenv("QEMU_PAGESIZE") : NULL;
    return emulated ? atoi(emulated) : sysconf(_SC_PAGESIZE);
}
#endif
