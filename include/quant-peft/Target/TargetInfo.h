//===- TargetInfo.h - What planning asks of a target ------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The half of a back end that passes see. It lies below them, so a host that
// links only the transforms has it too. Backend.h has the other half.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TARGET_TARGETINFO_H
#define QUANT_PEFT_TARGET_TARGETINFO_H

#include "quant-peft/Dialect/Exec/Exec.h"

namespace mlir::quant_peft {

class TensorBuilder;

inline constexpr StringLiteral defaultTargetName = "cpu";

/// The right operand of a matmul.
struct MatrixShape {
  int64_t batches, columns;
  exec::DepthAttr depth;
  /// A scheme, or the type of floats.
  Attribute content;
};

/// How the activations of a matmul are rounded.
struct ActivationRounding {
  bool toInt8 = false;
  /// The 16-bit type that f32 is rounded to, or null.
  Type toFloat = {};
};

struct TargetTraits {
  /// Whether plans may loop and branch.
  bool hasControlFlow = true;
  /// Whether a kernel may take the offset of a slice as an argument.
  bool hasDynamicOffsets = true;
  /// Whether matmuls take 16-bit rows, and so may round f32 to those.
  bool multipliesHalves = false;
  /// If matmuls can read rows wherever they lie, such as a convolution's
  /// patches, their tiles' height for floats and for bytes.
  std::optional<std::array<int64_t, 2>> looseTileHeights = std::nullopt;
  /// A matrix that is known only at run time is not packed if it is narrower.
  int64_t minColumnsToPack = 8;
  /// Whether it pays to pack codes that are known only at run time.
  bool packsCodesAtRunTime = false;
  /// Whether one thread is the fastest way to sort a row.
  bool sortsByRows = false;
  /// Whether kernels compute the ops that have `exec.per_row`.
  bool computesRowValues = false;
  /// Whether a launch may be `beside` another, and whether a `prologue`.
  bool groupsLaunches = false, takesPrologues = false;
  /// Whether arithmetic on indices costs less to repeat than a launch does.
  bool recomputesIndices = false;
  /// Whether 16-bit arithmetic is slow enough to be worth avoiding.
  bool emulatesHalves = true;
  /// The elements that share counters in a histogram: enough that clearing and
  /// adding those up does not matter, and few enough to keep all cores busy.
  int64_t histogramPieceSize = 1 << 18;
};

class TargetInfo {
public:
  explicit TargetInfo(StringRef name, TargetTraits traits = {})
      : name(name), traits(traits) {}
  virtual ~TargetInfo() = default;

  const StringRef name;
  const TargetTraits traits;

  /// Null leaves the matrix as it is.
  virtual exec::PackedLayout chooseLayout(const MatrixShape &shape) const {
    return {};
  }
  /// Whether `exec.matmul` takes the layout. Otherwise a plain contraction
  /// reads it through `exec.unpack`.
  virtual bool canMultiply(exec::PackedLayout layout, bool transposed) const {
    return false;
  }
  /// The rows of an `exec.matmul` that multiplies by `layout`. The axes of
  /// `input` after its first `numLeading` make up the depth.
  virtual Value prepareRows(TensorBuilder &b, Value input, int64_t numLeading,
                            exec::PackedLayout layout,
                            ActivationRounding rounding) const {
    llvm_unreachable("a target that multiplies must prepare its rows");
  }

  /// Limits to fusion, beyond those that an op states for all targets.
  virtual bool needsOwnKernel(Operation *op) const { return false; }
  virtual bool needsStoredOperands(Operation *op) const { return false; }
  /// If `op` decides how its kernel is cut up, a number for the way in which it
  /// does. Ops with different numbers cannot share a kernel.
  virtual std::optional<int> getPartition(Operation *op) const { return {}; }

  /// Whether each kernel that reads `op` is to compute it, whatever that costs.
  virtual bool recomputes(Operation *op) const { return false; }
  /// Whether the anchor `op` can join a kernel that has the `anchors`. An op
  /// that goes by rows counts as one, and so does what is computed per row.
  virtual bool canJoin(Operation *op, ArrayRef<Operation *> anchors) const {
    return anchors.empty();
  }
  /// Whether `op` is in a form that only this target plans.
  virtual bool isOwnOp(Operation *op) const { return false; }
  /// Whether the math op `name`, unless it becomes a polynomial, has to call a
  /// library.
  virtual bool needsMathLibrary(StringRef name) const;
};

/// `target` must outlive its use. Returns false if its name is taken.
bool registerTarget(const TargetInfo &target);

/// The built-in ones, and then those that were registered.
SmallVector<const TargetInfo *> listTargets();

/// Reports an unknown name, and returns null.
const TargetInfo *findTarget(StringRef name, MLIRContext *context);

/// Such as "a, b or c".
std::string listAlternatives(ArrayRef<StringRef> names);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_TARGET_TARGETINFO_H
