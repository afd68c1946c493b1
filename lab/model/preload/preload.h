// The library that is loaded into each program. It takes the place of the C library's calls on RDMA's files.
#pragma once
#include <dlfcn.h>
#include <stdbool.h>
#include <sys/types.h>

#include "../protocol.h"

#define EXPORTED __attribute__((visibility("default")))

// The C library's function of this name.
#define REAL(name)                                               \
    ({                                                           \
        static void *known;                                      \
        void *found = __atomic_load_n(&known, __ATOMIC_RELAXED); \
        if (!found) found = dlsym(RTLD_NEXT, #name);             \
        __atomic_store_n(&known, found, __ATOMIC_RELAXED);       \
        (typeof(&name))found;                                    \
    })

// The model's folder; empty if the program does not run under the model.
extern char model_folder[];
// Null if the program does not run under the model.
extern struct shared_pages *shared;

void interfaces_prepare(void);

// Whether the descriptor is one of the model's.
bool channel_is_ours(int fd);
// Opens a device node. Returns a descriptor, or -1 with errno set.
int channel_open(int node);
// Has the model carry out a system call. Returns its result, or -1 with errno set.
ssize_t channel_call(int fd, enum call_kind kind, const void *address, size_t size);
// Maps a part of `struct shared_pages`, for reading.
void *channel_map_shared(size_t offset, size_t length);
