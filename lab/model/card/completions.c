// Writing completion entries, and raising completion events.
#include "card.h"

enum { CONSUMED_WORD, ARMING_WORD };
enum { INDEX_MASK = 0xffffff, ONLY_SOLICITED = 1 << 24, SEQUENCE_SHIFT = 28 };

// A card learns of an arming by a write to a register, which the model cannot see. So that the record's initial zeros
// do not read as the first arming, they are replaced with an arming that is out of date.
void cq_start(struct cq *cq) {
    __be32 stale = htobe32(3u << SEQUENCE_SHIFT);
    dma_write(cq->doorbell.process, cq->doorbell.address + 4 * ARMING_WORD, &stale, sizeof stale, 0);
}

// The index that the program has published is the card's only measure of room.
static bool has_room(struct cq *cq, uint32_t entries) {
    if (((cq->produced - cq->consumed) & INDEX_MASK) >= entries)
        doorbell_read(&cq->doorbell, CONSUMED_WORD, &cq->consumed);
    return ((cq->produced - cq->consumed) & INDEX_MASK) < entries;
}

void cq_push(struct cq *cq, struct completion completion) {
    if (cq->overrun) return;
    if (!cq->ignores_overrun && !has_room(cq, cq->entries)) {
        cq->overrun = true;
        object_raise(&cq->object, IBV_EVENT_CQ_ERR);
        return;
    }
    // An entry of 128 bytes has its fields in the second half.
    struct mlx5_cqe64 halves[2] = {[1] = completion.entry}, *entry = &halves[1];
    uint32_t length = be32toh(entry->byte_cnt);
    entry->timestamp = htobe64(clock_tick());
    entry->op_own = completion.kind << 4 | completion.solicited << 1 | !!(cq->produced & cq->entries);
    if (completion.syndrome) {
        ((struct mlx5_err_cqe *)entry)->syndrome = completion.syndrome;
        // A card's own codes are not published.
        ((struct mlx5_err_cqe *)entry)->vendor_err_synd = ~completion.syndrome;
    }
    if (completion.data) {
        memcpy(length <= 32 ? entry : entry - 1, completion.data, length);
        entry->op_own |= length <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
    }
    uint64_t slot = cq->ring + (uint64_t)(cq->produced++ & (cq->entries - 1)) * cq->entry_size;
    dma_write(cq->doorbell.process, slot, (char *)(entry + 1) - cq->entry_size, cq->entry_size, sizeof entry->op_own);
    if (completion.solicited || completion.syndrome) cq->solicited = cq->produced;
}

// The old ring ends with an entry that says so, and the provider copies what lies before that one.
bool cq_move(struct cq *cq, uint64_t ring, uint32_t entries) {
    if (cq->overrun || !has_room(cq, MIN(entries, cq->entries))) return false;
    cq_push(cq, (struct completion){.kind = MLX5_CQE_RESIZE_CQ});
    cq->ring = ring;
    cq->entries = entries;
    return true;
}

// How many entries an arming has not seen, if one of them is what it asks for.
static uint32_t unseen(struct cq *cq, uint32_t arming) {
    if (arming >> SEQUENCE_SHIFT != cq->events % 4) return 0;
    uint32_t count = (cq->produced - arming) & INDEX_MASK;
    return !(arming & ONLY_SOLICITED) || cq->produced - cq->solicited < count ? count : 0;
}

// An arming that is behind the card raises its event at once.
bool cq_notify(struct cq *cq) {
    uint32_t arming;
    if (!cq->channel || !unseen(cq, doorbell_hint(&cq->doorbell, ARMING_WORD))) return false;
    uint32_t count = doorbell_read(&cq->doorbell, ARMING_WORD, &arming) ? unseen(cq, arming) : 0;
    if (count == 0) return false;
    if (count < cq->moderation.cq_count) {
        cq->event_owed = cq->event_owed ?: now();
        if (now() - cq->event_owed < cq->moderation.cq_period * MICROSECOND) return false;
    }
    cq->event_owed = 0;
    cq->events++;
    file_push(cq->channel, cq, &cq->events_reported, &cq->object.user_handle, sizeof cq->object.user_handle);
    return true;
}
