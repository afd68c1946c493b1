// Memory, time and numbered tables.
#include <stdarg.h>
#include <time.h>

#include "model.h"

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("model: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(125);
}

void *reallocate(void *memory, size_t size) {
    memory = realloc(memory, size);
    if (!memory) die("out of memory");
    return memory;
}

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

uint32_t table_add(struct table *table, void *entry) {
    uint32_t at = table->lowest_free;
    while (at < table->length && table->entries[at]) at++;
    if (at == table->room) {
        table->room = MAX(2 * table->room, 16);
        table->entries = reallocate(table->entries, table->room * sizeof *table->entries);
    }
    table->entries[at] = entry;
    table->length = MAX(table->length, at + 1);
    table->lowest_free = at + 1;
    table->count++;
    return table->first + at;
}

void *table_get(const struct table *table, uint32_t number) {
    return number - table->first < table->length ? table->entries[number - table->first] : NULL;
}

void table_remove(struct table *table, uint32_t number) {
    uint32_t at = number - table->first;
    table->entries[at] = NULL;
    table->count--;
    table->lowest_free = MIN(table->lowest_free, at);
    while (table->length && !table->entries[table->length - 1]) table->length--;
}
