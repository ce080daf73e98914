// The cores that a thread may run on. The caller's thread is the application's, so it is bound only while it works here.
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <string.h>

enum { MAX_CORES = 8192 }; // as in runtime/affinity.py

typedef struct {
  cpu_set_t sets[MAX_CORES / CPU_SETSIZE];
} Cores;

typedef struct {
  bool is_wanted, is_active;
  Cores own, before;
} Binding;

/// If the system refuses, as it does once a container has lost those cores, the thread works where it is.
static inline void binding_enter(Binding *binding) {
  binding->is_active = binding->is_wanted && !sched_getaffinity(0, sizeof(Cores), binding->before.sets) &&
                       memcmp(&binding->before, &binding->own, sizeof(Cores)) &&
                       !sched_setaffinity(0, sizeof(Cores), binding->own.sets);
}

static inline void binding_leave(Binding *binding) {
  if (binding->is_active)
    sched_setaffinity(0, sizeof(Cores), binding->before.sets);
}
