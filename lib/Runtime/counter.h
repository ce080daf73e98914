// A number that only grows, which one thread writes and others wait for: first spinning, then asleep.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Two cache lines, because CPUs fetch them in pairs.
#define UNSHARED _Alignas(128)

typedef struct {
  UNSHARED _Atomic int64_t value;
  _Atomic uint32_t sleepers;
  _Atomic uint32_t wakeups; // the futex word, which cannot have 64 bits
} Counter;

static inline int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static inline void counter_set(Counter *counter, int64_t value) {
  // Sequentially consistent, as in counter_await: either we see the sleeper, or it sees the value.
  // That also drains a kernel's non-temporal stores, which a release alone would not on x86.
  atomic_store(&counter->value, value);
  if (atomic_load(&counter->sleepers)) {
    atomic_fetch_add(&counter->wakeups, 1);
    syscall(SYS_futex, &counter->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  }
}

static inline bool counter_reached(Counter *counter, int64_t target) { return atomic_load(&counter->value) >= target; }

/// Waits for `target`, spinning for `spin` nanoseconds first. Gives up after about `patience`, unless that is NULL.
static inline bool counter_await(Counter *counter, int64_t target, int64_t spin, const struct timespec *patience) {
  for (int64_t start = 0; !counter_reached(counter, target); sched_yield()) {
    for (int round = 0; round < (spin ? 256 : 0); round++, relax())
      if (counter_reached(counter, target))
        return true;
    int64_t now = nanoseconds();
    start = start ? start : now;
    if (now - start < spin)
      continue;
    atomic_fetch_add(&counter->sleepers, 1);
    uint32_t seen = atomic_load(&counter->wakeups);
    if (!counter_reached(counter, target))
      syscall(SYS_futex, &counter->wakeups, FUTEX_WAIT_PRIVATE, seen, patience, NULL, 0);
    atomic_fetch_sub(&counter->sleepers, 1);
    if (patience || counter_reached(counter, target))
      break;
  }
  return counter_reached(counter, target);
}
