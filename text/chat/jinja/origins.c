#include "text/chat/jinja/origins.h"

#include <string.h>

#include "base/arith.h"

enum { PAGE = 4096, PAGES_AT_ONCE = 16, BUCKETS = 1 << 16 };

typedef struct rq_origin_page {
    uintptr_t number;
    struct rq_origin_page *next;
    uint8_t origins[PAGE];
} rq_origin_page;

/* One at a time, each would push the next string onto a new page, which would then need its own. */
static rq_origin_page *new_page(rq_jinja *run) {
    if (!run->spare_count) {
        run->spare_pages = rq_jinja_alloc(run, PAGES_AT_ONCE, sizeof(rq_origin_page));
        run->spare_count = PAGES_AT_ONCE;
    }
    return &run->spare_pages[--run->spare_count];
}

/* Those of a byte and the rest of its page. NULL where the page has none, unless `adds`. */
static uint8_t *origins_at(rq_jinja *run, const char *byte, bool adds) {
    const uintptr_t number = (uintptr_t)byte / PAGE;
    if (!run->origins)
        run->origins = rq_jinja_alloc(run, BUCKETS, sizeof(rq_origin_page *));
    rq_origin_page **link = &run->origins[number % BUCKETS];
    for (; *link && (*link)->number != number; link = &(*link)->next)
        rq_jinja_charge(run, RQ_WORK_OF_A_STEP);
    if (!*link && adds) {
        *link = new_page(run);
        (*link)->number = number;
    }
    return *link ? (*link)->origins + (uintptr_t)byte % PAGE : NULL;
}

static size_t within_page(const char *start, size_t size) {
    return rq_min(size, PAGE - (uintptr_t)start % PAGE);
}

uint8_t rq_origin_get(rq_jinja *run, const char *byte) {
    const uint8_t *origin = origins_at(run, byte, false);
    return origin ? *origin : 0;
}

void rq_origin_set(rq_jinja *run, rq_string text, uint8_t origin) {
    for (size_t at = 0, size; origin && at < text.size; at += size) {
        size = within_page(text.data + at, text.size - at);
        memset(origins_at(run, text.data + at, true), origin, size);
    }
}

char *rq_copy_text(rq_jinja *run, char *to, rq_string text) {
    for (size_t at = 0, size; at < text.size; at += size) {
        size = within_page(to + at, within_page(text.data + at, text.size - at));
        const uint8_t *known = origins_at(run, text.data + at, false);
        if (known)
            memcpy(origins_at(run, to + at, true), known, size);
    }
    return memcpy(to, text.data, text.size);
}

void rq_origins_read(rq_jinja *run, rq_string text, uint8_t *origins) {
    for (size_t at = 0, size; at < text.size; at += size) {
        size = within_page(text.data + at, text.size - at);
        const uint8_t *known = origins_at(run, text.data + at, false);
        if (known)
            memcpy(origins + at, known, size);
    }
}
