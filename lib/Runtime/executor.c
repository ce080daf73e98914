// Runs the fixed schedules of a plan's CPU workers on a pool of threads. placedc.runtime builds the tables.
//
// Each worker has a team of threads. The only synchronisation is that a thread counts the kernels it has finished,
// and others wait for that count: its team before a kernel, and other workers before they read what it has sent.
// The caller is thread 0. Where ranks are processes, there is one team, and the caller also sends and receives.
#define _GNU_SOURCE
#include "counter.h"
#include "mailbox.h"
#include "operand.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

typedef void Kernel(void *const *buffers, int64_t first_task, int64_t end_task);

enum { RUN, WAIT, CHECK, TRANSFER };

typedef struct {
  int64_t action;
  int64_t worker; // first, wait until this worker's team has finished...
  int64_t after;  // ...this many kernels; a check or a transfer counts as one
  Kernel *kernel;
  int64_t tasks;
  int64_t threads; // the most that are worth using
  const Operand *operands;
  int64_t operand_count; // CHECK has one, a byte that must not be zero
  int64_t number;        // what a failed CHECK reports, or which of the mailbox's transfers to make
  int64_t *times;        // if not NULL, where each thread notes when it started and ended the kernel
} Step;

typedef struct {
  const Step *steps;
  int64_t step_count;
  int64_t kernel_count;
  int64_t first_thread;
  int64_t thread_count; // 0 if the worker has no part in this schedule
} Program;

typedef struct {
  const Program *programs; // by worker
  int64_t worker_count;
  int64_t span;     // more than any program's kernels
  Mailbox *mailbox; // NULL if all ranks are in this process
} Schedule;

typedef struct Pool Pool;

typedef struct {
  Counter progress; // the call's base, plus the kernels that it has finished in it, plus 1 at its end
  Counter start;    // the base of the latest call that it has a part in
  UNSHARED Pool *pool;
  pthread_t handle;
  void *scratch;
  int64_t worker, step, finished;
} Thread;

struct Pool {
  Thread *threads;
  int64_t thread_count, spin;
  const Schedule *schedule; // NULL between calls; a thread that is started then ends
  int64_t base, end;        // of the counts that the current call uses
  _Atomic int64_t failed_check;
  _Atomic bool cancelled;
};

enum { DONE = -1, PENDING = -2 };

// Waking a thread takes tens of microseconds, so it spins through waits of up to ten times that.
static const int64_t SPIN = 1000000, IDLE_SPIN = 300000;
// The caller returns to Python this often, so that signals are handled.
static const struct timespec SLICE = {0, 100000000};

static bool await_team(Pool *pool, const Program *team, int64_t count, const struct timespec *patience) {
  for (int64_t i = team->first_thread; i < team->first_thread + team->thread_count; i++)
    if (!counter_await(&pool->threads[i].progress, pool->base + count, pool->spin, patience))
      return false;
  return true;
}

static void run_kernel(const Step *step, Thread *self, int64_t member, int64_t members) {
  members = members < step->threads ? members : step->threads;
  if (member >= members || !step->tasks)
    return;
  void *buffers[step->operand_count + 1];
  for (int64_t i = 0; i < step->operand_count; i++)
    buffers[i] = address_of(&step->operands[i]);
  buffers[step->operand_count] = self->scratch;
  int64_t start = step->times ? nanoseconds() : 0;
  step->kernel(buffers, step->tasks * member / members, step->tasks * (member + 1) / members);
  if (step->times) {
    step->times[2 * member] = start;
    step->times[2 * member + 1] = nanoseconds();
  }
}

/// Of several failures the lowest number is reported, whichever rank gets there first.
static void run_check(const Step *step, Pool *pool) {
  if (*address_of(step->operands))
    return;
  int64_t known = atomic_load(&pool->failed_check);
  while ((known == DONE || step->number < known) &&
         !atomic_compare_exchange_weak(&pool->failed_check, &known, step->number)) {
  }
}

/// Goes on from the thread's current step. With `patience`, it may stop early, and then returns false.
static bool run_steps(Thread *self, const struct timespec *patience) {
  Pool *pool = self->pool;
  const Program *programs = pool->schedule->programs, *program = &programs[self->worker];
  int64_t base = pool->base, member = self - pool->threads - program->first_thread;
  int64_t deadline = patience ? nanoseconds() + patience->tv_nsec : 0;
  Mailbox *mailbox = member ? NULL : pool->schedule->mailbox;
  for (; self->step < program->step_count; self->step++) {
    const Step *step = &program->steps[self->step];
    if (step->after && !await_team(pool, &programs[step->worker], step->after, patience))
      return false;
    if (step->action == WAIT)
      continue;
    if (patience && step->threads > 1 && nanoseconds() > deadline)
      return false;
    bool cancelled = atomic_load_explicit(&pool->cancelled, memory_order_relaxed);
    if (step->action == CHECK)
      run_check(step, pool);
    else if (step->action == RUN && !cancelled)
      run_kernel(step, self, member, program->thread_count);
    else if (mailbox && !cancelled && !mailbox_transfer(mailbox, step->number, deadline))
      return false;
    counter_set(&self->progress, base + ++self->finished);
    if (mailbox && !cancelled)
      mailbox_advance(mailbox);
  }
  counter_set(&self->progress, base + program->kernel_count + 1);
  return true;
}

static void *serve(void *argument) {
  Thread *self = argument;
  Pool *pool = self->pool;
  for (int64_t served = 0;; served = atomic_load(&self->progress.value)) {
    counter_await(&self->start, served + 1, pool->spin ? IDLE_SPIN : 0, NULL);
    if (!pool->schedule)
      return NULL;
    run_steps(self, NULL);
  }
}

void placed_close(Pool *pool) {
  for (int64_t i = 1; i < pool->thread_count; i++) {
    counter_set(&pool->threads[i].start, INT64_MAX);
    pthread_join(pool->threads[i].handle, NULL);
  }
  free(pool->threads);
  free(pool);
}

/// Threads spin only if each has a core. Returns NULL if the system refuses a thread.
Pool *placed_open(int64_t thread_count, bool spin, char *scratch, int64_t scratch_bytes) {
  Pool *pool = calloc(1, sizeof(Pool));
  Thread *threads = aligned_alloc(_Alignof(Thread), thread_count * sizeof(Thread));
  if (!pool || !threads) {
    free(pool);
    free(threads);
    return NULL;
  }
  pool->threads = memset(threads, 0, thread_count * sizeof(Thread));
  pool->spin = spin ? SPIN : 0;
  // Signals are for the application's threads.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (int64_t i = 0; i < thread_count; pool->thread_count = ++i) {
    threads[i].pool = pool;
    threads[i].scratch = scratch + i * scratch_bytes;
    if (i && pthread_create(&threads[i].handle, NULL, serve, &threads[i]))
      break;
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (pool->thread_count == thread_count)
    return pool;
  placed_close(pool);
  return NULL;
}

/// Goes on with a call that is PENDING. With `cancel`, its remaining kernels and transfers are skipped.
int64_t placed_resume(Pool *pool, bool cancel) {
  const Schedule *schedule = pool->schedule;
  if (!schedule)
    return DONE;
  if (cancel)
    atomic_store(&pool->cancelled, true);
  if (pool->threads->worker >= 0 && !run_steps(pool->threads, &SLICE))
    return PENDING;
  for (const Program *program = schedule->programs; program < schedule->programs + schedule->worker_count; program++)
    if (!await_team(pool, program, program->kernel_count + 1, &SLICE))
      return PENDING;
  pool->schedule = NULL;
  return atomic_load(&pool->failed_check);
}

/// Returns DONE, PENDING, or the number of the check that failed.
int64_t placed_run(Pool *pool, const Schedule *schedule) {
  pool->base = pool->end + 1;
  pool->end = pool->base + schedule->span;
  pool->schedule = schedule;
  atomic_store_explicit(&pool->failed_check, DONE, memory_order_relaxed);
  atomic_store_explicit(&pool->cancelled, false, memory_order_relaxed);
  pool->threads->worker = -1;
  if (schedule->mailbox)
    mailbox_reset(schedule->mailbox);
  for (int64_t worker = 0; worker < schedule->worker_count; worker++) {
    const Program *program = &schedule->programs[worker];
    for (int64_t i = program->first_thread; i < program->first_thread + program->thread_count; i++) {
      Thread *thread = &pool->threads[i];
      thread->worker = worker;
      thread->step = thread->finished = 0;
      if (i)
        counter_set(&thread->start, pool->base);
    }
  }
  return placed_resume(pool, false);
}
