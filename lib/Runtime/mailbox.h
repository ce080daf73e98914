// The messages that a worker exchanges with other processes in one call. runtime/transports/mpi builds the tables.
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
  int64_t waiting_since; // 0, or when the wait for `peer` began
  int64_t peer;
  int64_t error; // what MPI returned for a message of `peer`
} Transport;

typedef struct {
  Operand place;
  int64_t size; // fits an int
  int64_t peer;
  int64_t is_sent;
  Handle request; // the null request, which is always done, once it has completed
} Message;

typedef struct {
  Transport *transport;    // NULL if all ranks are in this process
  Message *messages;       // in the order in which they start
  int64_t started, oldest; // every message before `oldest` is done
} Mailbox;

// A peer that is this late is at other work. Napping costs it little, and frees our core.
static const int64_t EAGER_WAIT = 20000000;
static const struct timespec NAP = {0, 50000};

static inline bool message_succeeded(Transport *mpi, const Message *message, int error) {
  if (error && !mpi->error) {
    mpi->error = error;
    mpi->peer = message->peer;
  }
  return !mpi->error;
}

static inline bool message_test(Transport *mpi, Message *message) {
  int64_t status[8]; // larger than any library's MPI_Status
  int done = 0;
  return !mpi->error && message_succeeded(mpi, message, mpi->test(&message->request, &done, status)) && done;
}

static inline bool message_await(Transport *mpi, Message *message, int64_t deadline) {
  for (;;) {
    for (int round = 0; round < 64; round++)
      if (message_test(mpi, message))
        return true;
    if (mpi->error)
      return false;
    int64_t now = nanoseconds();
    mpi->waiting_since = mpi->waiting_since ? mpi->waiting_since : now;
    mpi->peer = message->peer;
    if (now > deadline)
      return false;
    if (now - mpi->waiting_since < EAGER_WAIT)
      sched_yield();
    else
      nanosleep(&NAP, NULL);
  }
}

/// MPI moves large messages only while it is being called, so this runs between kernels.
static inline void mailbox_advance(Mailbox *box) {
  while (box->oldest < box->started && message_test(box->transport, &box->messages[box->oldest]))
    box->oldest++;
}

/// Starts the messages before `end`. Returns false after an error.
static inline bool mailbox_start(Mailbox *box, int64_t end) {
  Transport *mpi = box->transport;
  for (; box->started < end && !mpi->error; box->started++) {
    Message *message = &box->messages[box->started];
    Start *start = message->is_sent ? mpi->send : mpi->receive;
    int error = start(address_of(&message->place), message->size, mpi->byte, message->peer, mpi->tag,
                      mpi->communicator, &message->request);
    message_succeeded(mpi, message, error);
  }
  return !mpi->error;
}

/// Returns false after an error, or if it is still waiting at the deadline. Then it can be called again.
static inline bool mailbox_await(Mailbox *box, int64_t first, int64_t end, int64_t deadline) {
  for (int64_t i = first > box->oldest ? first : box->oldest; i < end; i++)
    if (!message_await(box->transport, &box->messages[i], deadline))
      return false;
  box->transport->waiting_since = 0;
  return true;
}
