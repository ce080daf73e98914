// Runs the fixed schedules of a plan's CPU workers on a pool of threads. runtime/schedule.py builds the tables.
//
// Each worker has a team of threads. The only synchronisation is that a thread counts the steps it has finished,
// and others wait for that count: its team before a kernel, and other workers before they read what it has sent.
// The caller is thread 0. Where ranks are processes, there is one team, and the caller also sends and receives.
//
// Each thread works through a queue of calls, so one stage of a pipeline can be some calls ahead of the next.
#define _GNU_SOURCE
#include "affinity.h"
#include "counter.h"
#include "mailbox.h"
#include "operand.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

typedef void Kernel(void *const *buffers, int64_t first_task, int64_t end_task);

// START and COMPLETE are for messages between processes.
enum { RUN, WAIT, CHECK, START, COMPLETE };

typedef struct {
  int64_t action;
  int64_t worker; // first, wait until this worker's team has finished...
  int64_t after;  // ...this many steps; a WAIT does not count
  Kernel *kernel;
  int64_t tasks;
  int64_t threads; // the most that are worth using
  const Operand *operands;
  int64_t count;  // of the operands or the messages. CHECK has one operand, a byte that must not be zero
  int64_t number; // what a failed CHECK reports, or the first of the messages
  int64_t *times; // if not NULL, where each thread notes when it started and ended the kernel
} Step;

typedef struct {
  const Step *steps;
  int64_t step_count;
  int64_t counted_steps;
  int64_t first_thread;
  int64_t thread_count; // 0 if the worker has no part in this schedule
} Program;

/// One call at a time uses a schedule, and the memory that it points to.
typedef struct {
  const Program *programs; // by worker
  int64_t worker_count;
  int64_t span; // more than any program's counted steps
  Mailbox mailbox;
  // Of the call:
  int64_t base; // of its counts
  _Atomic int64_t failed_check;
  _Atomic bool cancelled;
  bool follows; // whether the call before it, which has the same programs, may still be running
  bool unfinished;
} Schedule;

typedef struct {
  Schedule *schedule; // NULL ends the thread
  const Program *program;
} Part;

enum { QUEUE = 64 }; // the most calls that may be unfinished

typedef struct Pool Pool;

typedef struct {
  Counter progress; // its call's base, plus the steps that it has finished in it, plus 1 at its end
  Counter queued;   // how many parts it has been given
  UNSHARED Part queue[QUEUE];
  UNSHARED Pool *pool;
  pthread_t handle;
  void *scratch;
  int64_t served, step, finished; // whole parts; and of the current one, all steps and the counted ones
} Thread;

struct Pool {
  Thread *threads;
  int64_t thread_count, spin;
  UNSHARED int64_t next_base;
  int64_t started, finished; // calls
  Schedule *calls[QUEUE];
  Binding caller;
};

// How a call stands, unless a check has failed. Those are numbered from 1.
enum { DONE = 0, PENDING = -1, CLOSED = -2 };

// Waking a thread takes tens of microseconds, so it spins through waits of up to ten times that.
static const int64_t SPIN = 1000000, IDLE_SPIN = 300000;
// The caller returns to Python this often, so that signals are handled.
static const struct timespec SLICE = {0, 100000000};
// While it waits for other processes in Python, the caller works on its queue for this long at a time.
static const struct timespec MOMENT = {0, 200000};

static bool await_team(Pool *pool, const Program *team, int64_t count, const struct timespec *patience) {
  for (int64_t i = team->first_thread; i < team->first_thread + team->thread_count; i++)
    if (!counter_await(&pool->threads[i].progress, count, pool->spin, patience))
      return false;
  return true;
}

/// The count at which a thread has finished its part of the call with this base.
static int64_t end_of(const Program *program, int64_t base) { return base + program->counted_steps + 1; }

static void run_kernel(const Step *step, Thread *self, int64_t member, int64_t members) {
  members = members < step->threads ? members : step->threads;
  if (member >= members || !step->tasks)
    return;
  void *buffers[step->count + 1];
  for (int64_t i = 0; i < step->count; i++)
    buffers[i] = address_of(&step->operands[i]);
  buffers[step->count] = self->scratch;
  int64_t start = step->times ? nanoseconds() : 0;
  step->kernel(buffers, step->tasks * member / members, step->tasks * (member + 1) / members);
  if (step->times) {
    step->times[2 * member] = start;
    step->times[2 * member + 1] = nanoseconds();
  }
}

/// Of several failures the lowest number is reported, whichever rank gets there first.
static void run_check(const Step *step, Schedule *schedule) {
  if (*address_of(step->operands))
    return;
  int64_t known = atomic_load(&schedule->failed_check);
  while ((known == DONE || step->number < known) &&
         !atomic_compare_exchange_weak(&schedule->failed_check, &known, step->number)) {
  }
}

static bool run_messages(const Step *step, Mailbox *mailbox, int64_t deadline) {
  int64_t end = step->number + step->count;
  return step->action == START ? mailbox_start(mailbox, end) : mailbox_await(mailbox, step->number, end, deadline);
}

/// Goes on with the thread's oldest part. With `patience`, it may stop early, and then returns false.
static bool run_part(Thread *self, const struct timespec *patience) {
  Pool *pool = self->pool;
  Schedule *schedule = self->queue[self->served % QUEUE].schedule;
  const Program *programs = schedule->programs, *program = self->queue[self->served % QUEUE].program;
  int64_t base = schedule->base, member = self - pool->threads - program->first_thread;
  int64_t deadline = patience ? nanoseconds() + patience->tv_nsec : 0;
  Mailbox *mailbox = !member && schedule->mailbox.transport ? &schedule->mailbox : NULL;
  // The team may still be writing the state that this call reads.
  if (schedule->follows && !await_team(pool, program, end_of(program, base - schedule->span), patience))
    return false;
  for (; self->step < program->step_count; self->step++) {
    const Step *step = &program->steps[self->step];
    if (step->after && !await_team(pool, &programs[step->worker], base + step->after, patience))
      return false;
    if (step->action == WAIT)
      continue;
    if (patience && step->threads > 1 && nanoseconds() > deadline)
      return false;
    bool cancelled = atomic_load_explicit(&schedule->cancelled, memory_order_relaxed);
    if (step->action == CHECK)
      run_check(step, schedule);
    else if (step->action == RUN && !cancelled)
      run_kernel(step, self, member, program->thread_count);
    else if (mailbox && !cancelled && !run_messages(step, mailbox, deadline))
      return false;
    counter_set(&self->progress, base + ++self->finished);
    if (mailbox && !cancelled && step->action == RUN)
      mailbox_advance(mailbox);
  }
  self->served++;
  self->step = self->finished = 0;
  counter_set(&self->progress, end_of(program, base));
  return true;
}

static bool has_parts(Thread *self) { return counter_reached(&self->queued, self->served + 1); }

static void give(Thread *thread, Part part) {
  int64_t count = atomic_load_explicit(&thread->queued.value, memory_order_relaxed);
  thread->queue[count % QUEUE] = part;
  counter_set(&thread->queued, count + 1);
}

static void *serve(void *argument) {
  Thread *self = argument;
  for (;;) {
    counter_await(&self->queued, self->served + 1, self->pool->spin ? IDLE_SPIN : 0, NULL);
    if (!self->queue[self->served % QUEUE].schedule)
      return NULL;
    run_part(self, NULL);
  }
}

static bool has_ended(Pool *pool, const Schedule *schedule) {
  for (const Program *program = schedule->programs; program < schedule->programs + schedule->worker_count; program++)
    for (int64_t i = program->first_thread; i < program->first_thread + program->thread_count; i++)
      if (!counter_reached(&pool->threads[i].progress, end_of(program, schedule->base)))
        return false;
  return true;
}

/// Works towards the end of the oldest unfinished call for one slice of time. Returns whether it has ended.
static bool finish_oldest(Pool *pool) {
  Schedule *schedule = pool->calls[pool->finished % QUEUE];
  Mailbox *mailbox = schedule->mailbox.transport ? &schedule->mailbox : NULL;
  Thread *caller = pool->threads;
  if (has_parts(caller) && caller->queue[caller->served % QUEUE].schedule == schedule && !run_part(caller, &SLICE))
    return false;
  // Rather than wait for later stages, the caller goes on to its part of the next call.
  if (has_parts(caller) && !mailbox && !has_ended(pool, schedule)) {
    run_part(caller, &SLICE);
    return false;
  }
  for (const Program *program = schedule->programs; program < schedule->programs + schedule->worker_count; program++)
    if (!await_team(pool, program, end_of(program, schedule->base), &SLICE))
      return false;
  if (mailbox && !atomic_load(&schedule->cancelled) &&
      !mailbox_await(mailbox, 0, mailbox->started, nanoseconds() + SLICE.tv_nsec))
    return false;
  schedule->unfinished = false;
  pool->finished++;
  return true;
}

// A signal handler can close the pool between any two of the functions below, so they all take NULL for it.

/// Works towards the end of this call, or with NULL of all. Returns how it stands.
int placed_finish(Pool *pool, const Schedule *schedule) {
  if (!pool)
    return CLOSED;
  while (schedule ? schedule->unfinished : pool->finished < pool->started) {
    binding_enter(&pool->caller);
    bool is_finished = finish_oldest(pool);
    binding_leave(&pool->caller);
    if (!is_finished)
      return PENDING;
  }
  return schedule ? atomic_load(&schedule->failed_check) : DONE;
}

/// Returns only when every call has ended. With `cancel`, their remaining kernels and messages are skipped.
void placed_wind_up(Pool *pool, bool cancel) {
  if (pool && cancel)
    for (int64_t call = pool->finished; call < pool->started; call++)
      atomic_store(&pool->calls[call % QUEUE]->cancelled, true);
  while (placed_finish(pool, NULL) == PENDING) {
  }
}

/// Queues a call. Any unfinished ones must have the same programs.
void placed_start(Pool *pool, Schedule *schedule) {
  if (!pool)
    return;
  schedule->base = pool->next_base;
  pool->next_base += schedule->span;
  schedule->follows = pool->finished < pool->started;
  schedule->unfinished = true;
  schedule->mailbox.started = schedule->mailbox.oldest = 0;
  atomic_store_explicit(&schedule->failed_check, DONE, memory_order_relaxed);
  atomic_store_explicit(&schedule->cancelled, false, memory_order_relaxed);
  pool->calls[pool->started++ % QUEUE] = schedule;
  for (const Program *program = schedule->programs; program < schedule->programs + schedule->worker_count; program++)
    for (int64_t i = program->first_thread; i < program->first_thread + program->thread_count; i++)
      give(&pool->threads[i], (Part){schedule, program});
}

/// A call from its start, after all others. Returns what `placed_finish` does.
int placed_run(Pool *pool, Schedule *schedule) {
  placed_wind_up(pool, false);
  placed_start(pool, schedule);
  return placed_finish(pool, schedule);
}

/// Does a little of the caller's part of the queued calls. Returns whether there was any.
int placed_work(Pool *pool) {
  if (!pool || !has_parts(pool->threads))
    return false;
  Thread *caller = pool->threads;
  Transport *transport = caller->queue[caller->served % QUEUE].schedule->mailbox.transport;
  binding_enter(&pool->caller);
  run_part(caller, &MOMENT);
  binding_leave(&pool->caller);
  if (transport)
    transport->waiting_since = 0; // the caller has its own wait to time
  return true;
}

/// Cancels the unfinished calls, ends the threads, and leaves NULL in place of the pool.
void placed_close(Pool **handle) {
  Pool *pool = *handle;
  if (!pool)
    return;
  *handle = NULL;
  placed_wind_up(pool, true);
  for (int64_t i = 1; i < pool->thread_count; i++) {
    give(&pool->threads[i], (Part){NULL, NULL});
    pthread_join(pool->threads[i].handle, NULL);
  }
  free(pool->threads);
  free(pool);
}

/// Keeps a thread on these cores. Returns 0, or the system's reason for refusing.
int placed_bind(Pool *pool, int64_t thread, const int64_t *numbers, int64_t count) {
  Cores cores = {0};
  for (int64_t i = 0; i < count; i++)
    CPU_SET_S(numbers[i], sizeof cores, cores.sets);
  if (thread)
    return pthread_setaffinity_np(pool->threads[thread].handle, sizeof cores, cores.sets);
  pool->caller = (Binding){.is_wanted = true, .own = cores};
  return 0;
}

/// Threads spin only if each has a core. Returns NULL if the system refuses a thread.
Pool *placed_open(int64_t thread_count, bool spin, char *scratch, int64_t scratch_bytes) {
  Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
  Thread *threads = aligned_alloc(_Alignof(Thread), thread_count * sizeof(Thread));
  if (!pool || !threads) {
    free(pool);
    free(threads);
    return NULL;
  }
  *pool = (Pool){.threads = memset(threads, 0, thread_count * sizeof(Thread)), .spin = spin ? SPIN : 0};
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
  if (pool->thread_count < thread_count)
    placed_close(&pool);
  return pool;
}
