// Registration of the dialect, and the alias that keeps placements short in dumps.
#include "Placed.h"

#include "Dialect.cpp.inc"

using namespace placed;

namespace {
struct Aliases : mlir::OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;
  AliasResult getAlias(mlir::Attribute attribute, llvm::raw_ostream &name) const override {
    if (!llvm::isa<PlacementAttr>(attribute))
      return AliasResult::NoAlias;
    name << "p";
    return AliasResult::FinalAlias;
  }
};
} // namespace

void PlacedDialect::initialize() {
  registerAttributes();
  addOperations<
#define GET_OP_LIST
#include "Ops.cpp.inc"
      >();
  addInterfaces<Aliases>();
}
