// What Python calls through ctypes, because the bindings have no way to it.
#include "Placed.h"

#include "mlir/CAPI/IR.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"

extern "C" void placedLoadDialect(MlirContext context) { unwrap(context)->loadDialect<placed::PlacedDialect>(); }

/// Whether LLVM knows this CPU for the triple, and it has the feature.
extern "C" bool placedCpuHas(const char *tripleName, const char *cpu, const char *feature) {
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargetMCs();
  llvm::Triple triple(tripleName);
  std::string error;
  const llvm::Target *target = llvm::TargetRegistry::lookupTarget(triple, error);
  auto describe = [&](const char *name) {
    return std::unique_ptr<llvm::MCSubtargetInfo>(target->createMCSubtargetInfo(triple, name, ""));
  };
  return target && describe("")->isCPUStringValid(cpu) && describe(cpu)->checkFeatures(std::string("+") + feature);
}
