// Runs a kernel's threads as coroutines, with a GPU's barriers, shuffles and matrix instructions, and checks every access.
//
// Each warp runs as far as it can before the next starts, so a missing barrier gives a wrong result as well as a report.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 2 << 20, MAX_COPIES = 256 };
enum { SHUFFLE, LOAD_MATRIX, LOAD_TRANSPOSED, MULTIPLY_BF16, MULTIPLY_F16, BARRIER, DONE };
enum { WEIGHT, CONSTANT, RESULT, SHARED };
static const uint32_t SEVERAL = UINT32_MAX;

typedef struct {
  uint32_t thread, epoch; // numbered from 1 through the whole launch
} Stamp;

typedef struct {
  char *start;
  int64_t size, kind;
  Stamp *stamps; // for each byte, the last write and the last read
} Region;

typedef struct {
  char *to, *from;
  int size, group, width;
} Copy;

typedef struct {
  void *resume[5];
  ucontext_t context;
  bool is_started, has_waited; // for the kernel before this one
  int state;
  union {
    uint32_t words[10];
    char *row;
  } given;
  uint32_t taken[4];
  Copy copies[MAX_COPIES]; // started and not yet waited for, oldest first
  int copy_count, group;
  bool has_unpublished; // writes to shared memory, which wgmma might not see
} Thread;

_Alignas(1024) char dynamic_shared[256 << 10];
static Thread threads[MAX_THREADS];
static void *scheduler[5], *launcher[5], **arguments;
static void (*kernel)(void **);
static Region *regions;
static int region_count, block_size, current;
static uint32_t block, grid, epoch;
static char report[256];

static __attribute__((noinline, noreturn)) void jump(void **target) { __builtin_longjmp(target, 1); }

static __attribute__((noreturn)) void fail(const char *problem) {
  snprintf(report, sizeof report, "thread %d of block %u %s", current, block, problem);
  jump(launcher);
}

static __attribute__((noinline)) void pause_at(int state) {
  threads[current].state = state;
  if (!__builtin_setjmp(threads[current].resume))
    jump(scheduler);
}

static void thread_main(void) {
  for (;;) {
    threads[current].copy_count = 0, threads[current].has_waited = false;
    kernel(arguments);
    if (!threads[current].has_waited)
      fail("may end before the kernel before it");
    pause_at(DONE);
  }
}

static __attribute__((noinline)) void resume(int number) {
  Thread *thread = &threads[current = number];
  if (__builtin_setjmp(scheduler))
    return;
  if (thread->is_started)
    jump(thread->resume);
  void *stack = thread->context.uc_stack.ss_sp ? thread->context.uc_stack.ss_sp : malloc(STACK_BYTES);
  getcontext(&thread->context);
  thread->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
  makecontext(&thread->context, thread_main, 0);
  thread->is_started = true;
  setcontext(&thread->context);
}

static bool races(Stamp earlier, uint32_t me) {
  if (!earlier.thread || earlier.thread == me)
    return false;
  return earlier.epoch == epoch || (earlier.thread != SEVERAL && (earlier.thread - 1) / block_size != block);
}

void standin_access(char *address, int64_t size, int64_t alignment, int32_t is_write) {
  if ((uintptr_t)address % alignment)
    fail("makes a misaligned access");
  // The result comes first, because a scatter's is also its first input.
  Region *region = regions + region_count - 1;
  while (region >= regions && (address < region->start || address + size > region->start + region->size))
    region--;
  if (region < regions || (is_write && region->kind <= CONSTANT))
    fail(is_write ? "writes out of bounds" : "reads out of bounds");
  if (!threads[current].has_waited && region->kind != WEIGHT && region->kind != SHARED)
    fail("does not wait for the kernel before it");
  if (region->kind <= CONSTANT)
    return;
  threads[current].has_unpublished |= is_write && region->kind == SHARED;
  uint32_t me = block * block_size + current + 1;
  for (Stamp *written = region->stamps + 2 * (address - region->start); size--; written += 2) {
    Stamp *read = written + 1;
    if (races(*written, me) || (is_write && races(*read, me)))
      fail(region->kind == SHARED ? "has a race in shared memory" : "has a race in global memory");
    if (is_write)
      *written = (Stamp){me, epoch};
    else
      *read = (Stamp){read->epoch == epoch && read->thread != me ? SEVERAL : me, epoch};
  }
}

int32_t standin_thread(void) { return current; }
int32_t standin_block(void) { return block; }
int32_t standin_grid(void) { return grid; }
void standin_wait_for_previous(void) { threads[current].has_waited = true; }
void standin_barrier(int32_t number) { pause_at(BARRIER); }
void *standin_given(void) { return &threads[current].given; }

/// An asynchronous copy may write at any time until it is waited for. So it writes NaN at once, and its data at the last.
static void start_copy(char *to, char *from, int32_t size, int32_t width) {
  Thread *thread = &threads[current];
  if (thread->copy_count == MAX_COPIES)
    fail("has too many copies in flight");
  if (size)
    standin_access(from, size, width, false);
  standin_access(to, width, width, true);
  memset(to, 0xFF, width);
  thread->copies[thread->copy_count++] = (Copy){to, from, size, thread->group, width};
}

void standin_copy(char *to, char *from, int32_t size) { start_copy(to, from, size, 16); }
void standin_copy_whole(char *to, char *from) { start_copy(to, from, 16, 16); }
void standin_copy_word(char *to, char *from) { start_copy(to, from, 4, 4); }
void standin_commit(void) { threads[current].group++; }

void standin_wait(int32_t groups_left) {
  Thread *thread = &threads[current];
  Copy *copy = thread->copies;
  for (; thread->copy_count && copy->group < thread->group - groups_left; copy++, thread->copy_count--) {
    standin_access(copy->to, copy->width, copy->width, true);
    memcpy(memset(copy->to, 0, copy->width), copy->from, copy->size);
  }
  memmove(thread->copies, copy, thread->copy_count * sizeof(Copy));
}

/// An instruction of the whole warp, on what each thread has put in `standin_given`.
void *standin_collective(int32_t instruction) {
  if (instruction == LOAD_MATRIX || instruction == LOAD_TRANSPOSED)
    standin_access(threads[current].given.row, 16, 16, false);
  pause_at(instruction);
  return threads[current].taken;
}

int32_t standin_shuffle(int32_t mask, int32_t value, int32_t distance, int32_t clamp) {
  if (mask != -1 || clamp != WARP - 1 || distance >= WARP)
    fail("shuffles with less than a whole warp");
  threads[current].given.words[0] = value, threads[current].given.words[1] = distance;
  return *(int32_t *)standin_collective(SHUFFLE);
}

void standin_warp_barrier(int32_t mask) { standin_shuffle(mask, 0, 0, WARP - 1); }

static float widened(uint32_t word, int half, int instruction) {
  union { uint16_t bits; _Float16 value; } narrow = {word >> 16 * half};
  union { uint32_t bits; float value; } wide = {(uint32_t)narrow.bits << 16};
  return instruction == MULTIPLY_F16 ? (float)narrow.value : wide.value;
}

// The layouts are those of "Matrix Fragments for mma.m16n8k16 with floating point type" in the PTX manual.
static void multiply(Thread *warp, int instruction) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < WARP; lane++) {
    int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < 8; i++) {
      int row = i < 2 || (4 <= i && i < 6) ? group : group + 8, column = member * 2 + (i & 1) + (i >= 4 ? 8 : 0);
      a[row][column] = widened(warp[lane].given.words[i / 2], i & 1, instruction);
    }
    for (int i = 0; i < 4; i++)
      b[member * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widened(warp[lane].given.words[4 + i / 2], i & 1, instruction);
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      float sum;
      memcpy(&sum, &warp[lane].given.words[6 + i], sizeof sum);
      for (int k = 0; k < 16; k++)
        sum += a[(lane >> 2) + (i >= 2 ? 8 : 0)][k] * b[k][lane % 4 * 2 + (i & 1)];
      memcpy(&warp[lane].taken[i], &sum, sizeof sum);
    }
}

int32_t standin_architecture;
int32_t standin_has_warp_groups(void) { return standin_architecture == 90; }
void standin_publish(void) { threads[current].has_unpublished = false; }

// As "Shared Memory Matrix Layout" and "Matrix Descriptor Format" of the PTX manual have it, for the swizzled forms.
static float described(uint64_t descriptor, bool is_transposed, int line, int k, int instruction) {
  uint32_t leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4, width = 256 >> (descriptor >> 62);
  uint32_t run = is_transposed ? k : line, along = 2 * (is_transposed ? line : k);
  uint32_t address = (descriptor << 4) + run / 8 * stride + run % 8 * width + along / width * leading + along % width;
  address ^= address >> 3 & (width - 16);
  char *element = dynamic_shared + ((address - (uintptr_t)dynamic_shared) & 0x3FFFF);
  standin_access(element, 2, 2, false);
  return widened(*(uint16_t *)element, 0, instruction);
}

/// This thread's part of a wgmma.
void standin_group_product(float *sums, int32_t count, uint64_t a, uint64_t b, int32_t is_half, int32_t turn_a, int32_t turn_b) {
  if (threads[current].has_unpublished)
    fail("multiplies tiles without a fence after its writes");
  int instruction = is_half ? MULTIPLY_F16 : MULTIPLY_BF16, top = current % 128 / WARP * 16 + current % WARP / 4;
  for (int k = 0; k < 16; k++) {
    float upper = described(a, turn_a, top, k, instruction), lower = described(a, turn_a, top + 8, k, instruction);
    for (int i = 0; i < count / 2; i++) {
      float right = described(b, turn_b, i / 2 * 8 + current % 4 * 2 + i % 2, k, instruction);
      sums[i / 2 * 4 + i % 2] += upper * right, sums[i / 2 * 4 + 2 + i % 2] += lower * right;
    }
  }
}

// Threads 8 m to 8 m + 7 give the rows of matrix m. Four consecutive threads take one row, or one column.
static void load_matrices(Thread *warp, bool transpose) {
  for (int lane = 0; lane < WARP; lane++)
    for (int matrix = 0; matrix < 4; matrix++) {
      uint16_t pair[2];
      for (int i = 0; i < 2; i++) {
        int line = lane / 4, place = lane % 4 * 2 + i;
        pair[i] = ((uint16_t *)warp[8 * matrix + (transpose ? place : line)].given.row)[transpose ? line : place];
      }
      memcpy(&warp[lane].taken[matrix], pair, sizeof pair);
    }
}

/// Runs a warp to a barrier or to its end, and says which.
static int run_warp(int first) {
  for (Thread *warp = threads + first;;) {
    for (int lane = 0; lane < WARP; lane++) {
      resume(first + lane);
      if (warp[lane].state != warp->state)
        fail("parts from its warp at a shuffle, a matrix instruction or a barrier");
    }
    if (warp->state >= BARRIER)
      return warp->state;
    if (warp->state == SHUFFLE)
      for (int lane = 0; lane < WARP; lane++)
        warp[lane].taken[0] = warp[lane ^ warp[lane].given.words[1]].given.words[0];
    else if (warp->state <= LOAD_TRANSPOSED)
      load_matrices(warp, warp->state == LOAD_TRANSPOSED);
    else
      multiply(warp, warp->state);
  }
}

static void run_block(void) {
  for (Region *region = regions; region < regions + region_count; region++)
    if (region->kind == SHARED) {
      memset(region->start, 0xFF, region->size);
      memset(region->stamps, 0, 2 * region->size * sizeof(Stamp));
    }
  for (int state = BARRIER; state != DONE; epoch++) {
    state = run_warp(0);
    for (int first = WARP; first < block_size; first += WARP)
      if (run_warp(first) != state)
        fail("parts from its block at a barrier");
  }
}

/// Returns what went wrong, or an empty text.
const char *standin_launch(void (*entry)(void **), void **given, Region *memory, int count, int blocks, int size) {
  kernel = entry, arguments = given, regions = memory, region_count = count, block_size = size;
  report[0] = 0, epoch = 1, grid = blocks;
  for (int i = 0; i < count; i++)
    regions[i].stamps = regions[i].kind <= CONSTANT ? NULL : calloc(2 * regions[i].size, sizeof(Stamp));
  if (__builtin_setjmp(launcher))
    for (int i = 0; i < MAX_THREADS; i++)
      threads[i].is_started = false;
  else
    for (block = 0; block < (uint32_t)blocks; block++)
      run_block();
  for (int i = 0; i < region_count; i++)
    free(regions[i].stamps);
  return report;
}
