#pragma once

#include <stdint.h>

/* What this process can still take: the least that the system, its control group and its own
 * limits allow. */
uint64_t rq_available_memory(void);
