// The card's free-running counter, and the page by which the provider turns it into the time of day.
#include <time.h>

#include "card.h"

static void publish_time_of_day(uint64_t ticks) {
    enum { SHIFT = 23 };
    struct mlx5_ib_clock_info *info = (void *)shared_pages->clock_info;
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    // Readers try again while the low bit is set, and when the count has changed under them.
    __atomic_add_fetch(&info->sign, 1, __ATOMIC_SEQ_CST);
    info->nsec = time.tv_sec * SECOND + time.tv_nsec;
    info->cycles = ticks;
    info->mult = (MILLISECOND << SHIFT) / CLOCK_KILOHERTZ;
    info->shift = SHIFT;
    info->mask = (UINT64_C(1) << 41) - 1;
    __atomic_add_fetch(&info->sign, 1, __ATOMIC_SEQ_CST);
}

uint64_t clock_tick(void) {
    static uint64_t next_publication;
    uint64_t time = now(), ticks = (unsigned __int128)time * CLOCK_KILOHERTZ / MILLISECOND;
    __atomic_store_n(&shared_pages->core_clock, htobe64(ticks), __ATOMIC_RELAXED);
    if (time >= next_publication) {
        publish_time_of_day(ticks);
        next_publication = time + 60 * SECOND;
    }
    return ticks;
}
