// The classes that ODS generates for the placed dialect, and what they need declared first.
#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/TensorEncoding.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace placed {

/// A split's outer or unit: a number, or else an extent.
struct SplitFactor {
  int64_t number = 1;
  mlir::StringAttr extent;
};

/// How one mesh axis shares a tensor.
struct AxisSbp {
  enum Kind { Broadcast, Split, Sum, Max, Min };
  Kind kind = Broadcast;
  int64_t dim = 0;
  SplitFactor outer, unit;

  auto fields() const { return std::tie(kind, dim, outer.number, outer.extent, unit.number, unit.extent); }
  bool operator==(const AxisSbp &other) const { return fields() == other.fields(); }
  friend llvm::hash_code hash_value(const AxisSbp &sbp) { return llvm::hash_value(sbp.fields()); }
};

inline bool isKeyword(mlir::Attribute attribute, std::initializer_list<llvm::StringRef> words) {
  auto text = llvm::dyn_cast<mlir::StringAttr>(attribute);
  return text && llvm::is_contained(words, text.getValue());
}

/// Whether the encoding has an extent for any dimension that is not static.
bool isBounded(mlir::Type type);

/// Whether NumPy can hold the shape, and no offset in bytes can overflow. An empty dimension counts as 1.
inline bool isAddressable(mlir::Type type) {
  llvm::ArrayRef<int64_t> shape = llvm::cast<mlir::ShapedType>(type).getShape();
  uint64_t elements = 1;
  for (int64_t size : shape)
    elements = llvm::SaturatingMultiply<uint64_t>(elements, std::max<int64_t>(size, 1));
  return shape.size() <= 64 && elements <= uint64_t{1} << 56;
}

} // namespace placed

#include "Dialect.h.inc"
#define GET_ATTRDEF_CLASSES
#include "Attrs.h.inc"
#define GET_OP_CLASSES
#include "Ops.h.inc"
