// The messages that a worker exchanges with other processes in one call. placedc.runtime.mpi builds the tables.
//
// One thread does all of it, and never blocks inside MPI: it must be able to give up on a peer.
#pragma once

#include "counter.h"
#include "operand.h"

/// An int in MPICH and a pointer in Open MPI. Either is passed in one register, and fits in this much memory.
typedef uintptr_t Handle;

typedef int Start(void *buffer, int count, Handle type, int peer, int tag, Handle communicator, Handle *request);

/// Filled at load from the MPI library that the process has, so that a plan links none.
typedef struct {
  Start *send, *receive;                                 // MPI_Isend, MPI_Irecv
  int (*test)(Handle *request, int *done, void *status); // MPI_Test
  Handle byte, communicator;
  int64_t tag;
} Transport;

typedef struct {
  Operand place;
  int64_t size; // fits an int
  int64_t peer;
  int64_t is_sent;
  Handle request; // the null request, which is always done, once it has completed
} Message;

/// Starts the messages before `start_end`, then waits for some that have been started.
typedef struct {
  int64_t start_end;
  const int64_t *awaited;
  int64_t awaited_count;
} Transfer;

typedef struct {
  const Transport *transport;
  Message *messages; // in the order in which they start
  const Transfer *transfers;
  int64_t started, oldest; // every message before `oldest` is done
  int64_t waiting_since;   // 0, or when the wait for `peer` began
  int64_t peer;
  int64_t error; // what MPI returned for a message of `peer`
} Mailbox;

// A peer that is this late is at other work. Napping costs it little, and frees our core.
static const int64_t EAGER_WAIT = 20000000;
static const struct timespec NAP = {0, 50000};

static inline void mailbox_reset(Mailbox *box) { box->started = box->oldest = box->waiting_since = 0; }

static inline bool mailbox_succeeded(Mailbox *box, const Message *message, int error) {
  if (error && !box->error) {
    box->error = error;
    box->peer = message->peer;
  }
  return !box->error;
}

static inline bool mailbox_test(Mailbox *box, Message *message) {
  int64_t status[8]; // larger than any library's MPI_Status
  int done = 0;
  return !box->error && mailbox_succeeded(box, message, box->transport->test(&message->request, &done, status)) && done;
}

/// MPI moves large messages only while it is being called, so this runs between kernels.
static inline void mailbox_advance(Mailbox *box) {
  while (box->oldest < box->started && mailbox_test(box, &box->messages[box->oldest]))
    box->oldest++;
}

static inline bool mailbox_await(Mailbox *box, Message *message, int64_t deadline) {
  for (;;) {
    for (int round = 0; round < 64; round++)
      if (mailbox_test(box, message))
        return true;
    if (box->error)
      return false;
    int64_t now = nanoseconds();
    box->waiting_since = box->waiting_since ? box->waiting_since : now;
    box->peer = message->peer;
    if (now > deadline)
      return false;
    if (now - box->waiting_since < EAGER_WAIT)
      sched_yield();
    else
      nanosleep(&NAP, NULL);
  }
}

/// Returns false after an error, or if it is still waiting at the deadline. Then it can be called again.
static inline bool mailbox_transfer(Mailbox *box, int64_t number, int64_t deadline) {
  const Transport *mpi = box->transport;
  const Transfer *transfer = &box->transfers[number];
  for (; box->started < transfer->start_end; box->started++) {
    Message *message = &box->messages[box->started];
    Start *start = message->is_sent ? mpi->send : mpi->receive;
    int error = start(address_of(&message->place), message->size, mpi->byte, message->peer, mpi->tag,
                      mpi->communicator, &message->request);
    if (!mailbox_succeeded(box, message, error))
      return false;
  }
  for (int64_t i = 0; i < transfer->awaited_count; i++)
    if (!mailbox_await(box, &box->messages[transfer->awaited[i]], deadline))
      return false;
  box->waiting_since = 0;
  return true;
}

/// Waits for the last sends of a call. Returns false as `mailbox_transfer` does.
static inline bool mailbox_drain(Mailbox *box, int64_t patience) {
  for (int64_t deadline = nanoseconds() + patience; box->oldest < box->started; box->oldest++)
    if (!mailbox_await(box, &box->messages[box->oldest], deadline))
      return false;
  box->waiting_since = 0;
  return true;
}
