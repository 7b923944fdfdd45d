//===- EntryCaller.h - Call compiled code without the runtime ---*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_PIPELINES_LIBRARY_ENTRYCALLER_H
#define QUANT_PEFT_LIB_PIPELINES_LIBRARY_ENTRYCALLER_H

#include "quant-peft/Codegen/Emitters/KernelBuilder.h"
#include "quant-peft/Target/Cpu/CpuChip.h"
#include "quant-peft/Target/Cuda/CudaChip.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace mlir::quant_peft {

/// What is still needed of an `exec.entry` once its code is generated.
struct EntrySummary {
  std::string name;
  /// The messages of its requirements on shapes, and of those on data.
  SmallVector<std::string> shapeChecks, dataChecks;
};

/// Writes in upstream's dialects the little of the runtime that generated code
/// needs: it fills in the Frame of Runtime/Format.h.
class EntryCaller {
public:
  /// `weights` are bytes, or null if there are none.
  EntryCaller(ModuleOp generated, ElementsAttr weights);
  virtual ~EntryCaller() = default;

  /// Gives `function` a body that runs the entry of this number.
  void define(func::FuncOp function, const EntrySummary &entry, size_t number);

protected:
  static constexpr int64_t wordBytes = 8;

  struct Call {
    LLVM::LLVMFuncOp run;
    /// Has only the extents so far.
    Address frame;
    ValueRange inputs, results;
    Term arenaBytes;
    bool checksData;
  };
  /// Returns whether the data met all requirements.
  virtual Term run(const Call &call) = 0;

  LLVM::LLVMFuncOp startFunction(StringRef name, ArrayRef<Type> arguments);
  Address allocateWords(int64_t count);
  Address storeWords(ValueRange values);
  void store(Value value, Address to) { LLVM::StoreOp::create(b, value, to); }
  Address getAddress(Value memref);
  Address storeAddresses(ValueRange inputs, ValueRange results);
  SmallVector<Value> getDynamicExtents(Value memref);
  Value allocate(MemRefType type, ValueRange extents);
  Value getWeights();
  /// Keeps a host's deallocation pass away from a buffer that we free.
  Operation *markManual(Operation *op);

  ModuleOp module;
  KernelBuilder b;
  Type pointer, word;
  MemRefType bytes;
  /// May be null.
  memref::GlobalOp weights;
};

/// Work items become the iterations of an `scf.parallel`.
std::unique_ptr<EntryCaller> createCpuCaller(ModuleOp generated,
                                             ElementsAttr weights,
                                             const CpuChip &chip,
                                             int64_t threads);

/// Kernels go into a `gpu.module`, and start by `gpu.launch_func`.
std::unique_ptr<EntryCaller> createGpuCaller(ModuleOp generated,
                                             ElementsAttr weights,
                                             const CudaChip &chip,
                                             bool copiesOperands);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_PIPELINES_LIBRARY_ENTRYCALLER_H
