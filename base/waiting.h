/* A number that threads wait on. A waiter spins briefly, which is enough where each thread has a
 * core, and then sleeps, so that its core goes to whoever it is waiting for. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* Starts zeroed. Whoever changes the value then calls rq_wake. */
typedef struct rq_awaited {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} rq_awaited;

/* Returns the value once it is no longer `seen`. */
uint32_t rq_await_change(rq_awaited *awaited, uint32_t seen);
void rq_await(rq_awaited *awaited, uint32_t wanted);

/* Wakes up to `count` sleepers, and waits for none of them. */
void rq_wake(rq_awaited *awaited, uint32_t count);
