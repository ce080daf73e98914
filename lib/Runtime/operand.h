// Where a buffer lies.
#pragma once

#include <stdint.h>

/// A base can change between calls, as an output's does.
typedef struct {
  char *const *base;
  int64_t offset;
} Operand;

static inline char *address_of(const Operand *operand) { return *operand->base + operand->offset; }
