//===- Launches.h - What a plan launches at once ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_ANALYSIS_LAUNCHES_H
#define QUANT_PEFT_ANALYSIS_LAUNCHES_H

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::quant_peft {

/// The kernels of one launch. Its arguments are buffers, and then extents.
struct KernelGroup {
  struct Member {
    func::FuncOp kernel;
    /// That of the group which has only this kernel.
    size_t number;
    /// The group's argument for each operand of its `exec.launch`.
    SmallVector<unsigned> arguments;
    /// The checks in the members before it.
    int64_t numEarlierChecks = 0;

    SmallVector<Value> pick(ValueRange all) const {
      return llvm::map_to_vector(arguments,
                                 [&](unsigned index) { return all[index]; });
    }
    bool operator==(const Member &other) const {
      return number == other.number && arguments == other.arguments;
    }
  };

  SmallVector<Member, 1> members;
  /// Whether the first member is one.
  bool hasPrologue = false;
  size_t numBuffers = 0, numExtents = 0;
  /// False for a kernel that runs only with others.
  bool isNeeded = true;
};

struct Launch {
  SmallVector<exec::LaunchOp, 1> ops;
  /// The number of its group, and an operand for each of that one's arguments.
  size_t group = 0;
  SmallVector<OpOperand *> arguments = {};
};

class LaunchTable {
public:
  explicit LaunchTable(ModuleOp planned);

  /// Each kernel alone, and then the larger groups.
  ArrayRef<KernelGroup> getGroups() const { return groups; }
  /// In the order of the text.
  ArrayRef<Launch> getLaunches(exec::EntryOp entry) { return launches[entry]; }

private:
  void findGroup(Launch &launch);

  SmallVector<KernelGroup, 0> groups;
  DenseMap<StringRef, size_t> numbers;
  DenseMap<Operation *, SmallVector<Launch, 0>> launches;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_ANALYSIS_LAUNCHES_H
