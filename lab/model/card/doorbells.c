// Doorbell records. The provider packs them into a few pages, which the card copies whole on each round.
#include "card.h"

enum { PAGE = 4096 };

struct doorbell_page {
    uint64_t address;
    uint32_t number, records;
    __be32 copy[PAGE / 4];
};

static struct doorbell_page *page_at(struct process *process, uint64_t address) {
    FOR_EACH(struct doorbell_page, page, &process->doorbell_pages) {
        if (page->address == address) return page;
    }
    struct doorbell_page *page = NEW(struct doorbell_page, .address = address);
    page->number = table_add(&process->doorbell_pages, page);
    return page;
}

struct doorbell doorbell_watch(struct process *process, uint64_t address) {
    struct doorbell_page *page = page_at(process, address - address % PAGE);
    page->records++;
    return (struct doorbell){process, page, address - address % 8};
}

void doorbell_unwatch(struct doorbell *doorbell) {
    if (--doorbell->page->records) return;
    table_remove(&doorbell->process->doorbell_pages, doorbell->page->number);
    free(doorbell->page);
}

// A page that cannot be read belongs to a process that is ending, or that has just closed its device.
void doorbells_scan(struct process *process) {
    struct iovec here[IOV_MAX], there[IOV_MAX];
    for (uint32_t at = 0, count; at < process->doorbell_pages.length && !process->ended;) {
        for (count = 0; at < process->doorbell_pages.length && count < IOV_MAX; at++) {
            struct doorbell_page *page = process->doorbell_pages.entries[at];
            if (!page) continue;
            here[count] = (struct iovec){page->copy, PAGE};
            there[count++] = (struct iovec){(void *)page->address, PAGE};
        }
        process_vm_readv(process->pid, here, count, there, count, 0);
    }
}

uint32_t doorbell_hint(const struct doorbell *doorbell, int word) {
    return be32toh(doorbell->page->copy[doorbell->address % PAGE / 4 + word]);
}

bool doorbell_read(const struct doorbell *doorbell, int word, uint32_t *value) {
    // The kernel may copy a word a byte at a time, so it counts only when two copies agree.
    __be32 copies[2];
    struct iovec here = {copies, sizeof copies}, record = {(char *)doorbell->address + 4 * word, 4};
    do {
        if (doorbell->process->ended) return false;
        if (process_vm_readv(doorbell->process->pid, &here, 1, (struct iovec[]){record, record}, 2, 0) < 8)
            return false;
    } while (copies[0] != copies[1]);
    *value = be32toh(copies[0]);
    return true;
}
