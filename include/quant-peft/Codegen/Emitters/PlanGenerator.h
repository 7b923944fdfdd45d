//===- PlanGenerator.h - Plans as host functions ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_EMITTERS_PLANGENERATOR_H
#define QUANT_PEFT_CODEGEN_EMITTERS_PLANGENERATOR_H

#include "quant-peft/Analysis/Launches.h"
#include "quant-peft/Codegen/Emitters/KernelBuilder.h"

#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Target/TargetInfo.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::quant_peft {

/// Checks that `module` is a plan, and reports the first op of a kernel that
/// `target` cannot generate: one that neither ElementEmitter knows nor
/// `hasGenerator`, or whose layout is another target's.
LogicalResult verifyPlannedFor(ModuleOp module, StringRef target,
                               function_ref<bool(Operation *)> hasGenerator);

/// Turns the entries of a planned module into the functions that the runtime
/// calls, as Runtime/Format.h describes. A target says how kernels are run.
class PlanGenerator {
public:
  /// The size of a pointer and of an extent.
  static constexpr int64_t wordBytes = 8;

  PlanGenerator(ModuleOp module, KernelBuilder &builder)
      : module(module), pointer(builder.getType<LLVM::LLVMPointerType>()),
        word(builder.getI64Type()),
        nothing(builder.getType<LLVM::LLVMVoidType>()), b(builder) {}
  virtual ~PlanGenerator() = default;

  void run();

protected:
  /// A function of the frame and the group's arguments that runs its kernels.
  /// There is only one of those, unless the target's traits allow more.
  virtual LLVM::LLVMFuncOp generateLauncher(const KernelGroup &group,
                                            size_t number) = 0;
  /// Follows a launch that has checks. A group counts them from its own first,
  /// and the runtime from the entry's, which is `numEarlier` before.
  virtual void handleChecks(Address frame, int64_t numEarlier) = 0;
  /// Comes before each launch of an entry whose launches do not run in order.
  virtual void announceLaunch(Address frame, int64_t number) {}
  virtual Term readFlag(Address frame, Address flag) = 0;

  LLVM::LLVMFuncOp
  startFunction(const Twine &name, Type result, ArrayRef<Type> arguments,
                LLVM::Linkage linkage = LLVM::Linkage::Internal);
  /// The types of a group's buffers, which are `buffer`, and of its extents.
  SmallVector<Type> getArgumentTypes(const KernelGroup &group,
                                     Type buffer) const;
  /// Stores `values`, a word each, on the stack.
  Address storeWords(ValueRange values);
  /// Calls the function at `offset` in the frame with the frame and `operands`.
  /// It returns nothing unless a `result` is given.
  Value callRuntime(Address frame, size_t offset, ArrayRef<Value> operands,
                    Type result = {});

  ModuleOp module;
  Type pointer, word, nothing;

private:
  void generateSizes(exec::EntryOp entry, size_t number);
  void generateRun(exec::EntryOp entry, size_t number,
                   ArrayRef<Launch> launches);
  void lowerLaunch(const Launch &launch, Address frame);
  void lowerPlanOp(Operation *op, Address frame);
  Block *inlineRegion(Region &region, Address extents, Address bindings);

  KernelBuilder &b;
  /// By the number of their group.
  DenseMap<size_t, LLVM::LLVMFuncOp> launchers;
  DenseMap<StringAttr, int64_t> globalOffsets;
  /// The requirements of the current entry that have been generated.
  int64_t numRequirements = 0;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_EMITTERS_PLANGENERATOR_H
