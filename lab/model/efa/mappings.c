// Rings and doorbells. On EFA they belong to the driver or the card, and the provider maps them. Each queue's are a file
// in the model's folder, which the preloaded library finds by the key.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "efa.h"

static const char *path_of(uint64_t key) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, MAPPING_PATH, model_folder, key);
    return path;
}

struct efa_memory efa_memory_create(size_t size) {
    static uint64_t last_key = FIRST_MAPPING_KEY;
    struct efa_memory memory = {.size = size, .key = last_key += MAPPING_ROOM};
    int fd = open(path_of(memory.key), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, size) < 0) die("cannot create %s: %m", path_of(memory.key));
    memory.bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory.bytes == MAP_FAILED) die("cannot map %s: %m", path_of(memory.key));
    close(fd);
    return memory;
}

// The program's own mappings stay valid until it ends them.
void efa_memory_destroy(struct efa_memory *memory) {
    munmap(memory->bytes, memory->size);
    unlink(path_of(memory->key));
}
