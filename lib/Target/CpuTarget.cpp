//===- CpuTarget.cpp - What is known about a CPU --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Target/CpuTarget.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/X86TargetParser.h"

using namespace mlir;
using namespace mlir::quant_peft;

static const llvm::Target *findBackend(const llvm::Triple &triple) {
  static const bool isAvailable = !llvm::InitializeNativeTarget() &&
                                  !llvm::InitializeNativeTargetAsmPrinter() &&
                                  !llvm::InitializeNativeTargetAsmParser();
  std::string error;
  return isAvailable ? llvm::TargetRegistry::lookupTarget(triple, error)
                     : nullptr;
}

static StringRef getBaselineName(const llvm::Triple &triple) {
  return triple.getArch() == llvm::Triple::x86_64 ? "x86-64" : "generic";
}

FailureOr<CpuTarget> CpuTarget::getBaseline(Location location) {
  return get(getBaselineName(llvm::Triple(llvm::sys::getProcessTriple())),
             location);
}

FailureOr<CpuTarget> CpuTarget::get(StringRef name, Location location) {
  CpuTarget target;
  target.triple = llvm::Triple(llvm::sys::getProcessTriple());
  const llvm::Target *backend = findBackend(target.triple);
  if (!backend)
    return emitError(location)
           << "LLVM cannot generate code for " << target.triple.str();

  bool isHost = name == "host",
       isX86 = target.triple.getArch() == llvm::Triple::x86_64;
  target.name = isHost ? llvm::sys::getHostCPUName() : name;
  std::unique_ptr<llvm::MCSubtargetInfo> generic(
      backend->createMCSubtargetInfo(target.triple, "", ""));
  if (!isHost && !generic->isCPUStringValid(name))
    return emitError(location) << "unknown CPU '" << name << "' for "
                               << target.triple.getArchName();

  if (!isX86)
    return target;

  // Ask the host itself: a virtual machine may hide what its CPU's name
  // implies.
  llvm::StringMap<bool> hostFeatures = llvm::sys::getHostCPUFeatures();
  std::unique_ptr<llvm::MCSubtargetInfo> named(
      backend->createMCSubtargetInfo(target.triple, target.name, ""));
  for (const qpf::format::CpuFeature &feature : qpf::format::x86Features)
    if (isHost ? hostFeatures.lookup(feature.name)
               : named->checkFeatures(std::string("+") + feature.name))
      target.features.emplace_back(feature.name);
  if (target.hasFeature("avx512f")) {
    target.tuning.panelsPerStrip = 4;
    target.tuning.stagedSlots = 128;
  }
  return target;
}

std::unique_ptr<llvm::TargetMachine> CpuTarget::createMachine() const {
  std::string enabled;
  for (const std::string &feature : features)
    enabled += (enabled.empty() ? "+" : ",+") + feature;
  // The baseline CPU, so that no unlisted feature is implied.
  return std::unique_ptr<llvm::TargetMachine>(
      findBackend(triple)->createTargetMachine(triple, getBaselineName(triple),
                                               enabled, llvm::TargetOptions(),
                                               llvm::Reloc::PIC_));
}
