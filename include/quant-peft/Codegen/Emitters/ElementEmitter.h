//===- ElementEmitter.h - Any element of a fused tensor ---------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_EMITTERS_ELEMENTEMITTER_H
#define QUANT_PEFT_CODEGEN_EMITTERS_ELEMENTEMITTER_H

#include "quant-peft/Codegen/Emitters/LaneIndex.h"

#include "quant-peft/Analysis/Extents.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include "llvm/Support/SaveAndRestore.h"

#include <map>

namespace mlir::quant_peft {

/// What a launch passes to a kernel.
struct KernelArguments {
  SmallVector<Address> inputs;
  Address output;
  SmallVector<Term> extents;

  /// `values` has the inputs, the output, and then the extents.
  KernelArguments(KernelBuilder &b, ValueRange values);
};

/// Emits the code for some lanes of any tensor in a kernel, by following its
/// producers back to the kernel's arguments. This is what fusion means here: no
/// tensor in between ever exists. A result is a scalar if it is the same in
/// every lane. Lanes that are not evenly spaced are computed one by one.
class ElementEmitter : public ExtentResolver {
public:
  ElementEmitter(KernelBuilder &builder, func::FuncOp kernel,
                 const KernelArguments &arguments);

  IndexAlgebra indices;

  Term emit(Value tensor, ArrayRef<LaneIndex> position);
  /// emit() at `leading`, and at `flat` within the remaining axes.
  Term emitFlat(Value tensor, ArrayRef<LaneIndex> leading,
                const LaneIndex &flat);

  /// The values that a region of scalar ops yields for `arguments`.
  KernelBuilder::Terms emitRegion(Region &region, ArrayRef<Term> arguments);

  /// Ends the kernel with the failure of its check `op` unless all lanes hold.
  void emitCheck(Operation *op, Term condition);

  bool hasChecks() const { return !checks.empty(); }
  /// The checks of the kernels that come before this one in its launch.
  int64_t numEarlierChecks = 0;

  /// Runs a loop of insertions on the kernel's result.
  void emitUpdates(scf::ForOp loop);

  /// Stores into the kernel's result.
  void store(Term value, ArrayRef<LaneIndex> position);

  /// As close to `lanes` as a vector can be without straddling a boundary in
  /// one of the kernel's tensors.
  int64_t fitLanes(int64_t lanes);
  /// Whether the result may be in the buffer of an input.
  bool writesInPlace() const { return isInPlace; }

  /// Makes `value` stand for `tensor`, wherever that is read next.
  void bind(Value tensor, Term value) { bound[tensor] = value; }

  /// The ops with `exec.per_row`, in order.
  ArrayRef<linalg::LinalgOp> getRowValues() const { return rowValues; }
  /// Computes and binds those for a row. If `reduce` is given, it stands in for
  /// emit() on the reductions.
  using Reducer = function_ref<Term(linalg::LinalgOp, const Position &)>;
  void bindRowValues(Term row, Reducer reduce = nullptr);

  /// Starts now the loads that `body` needs, so that their time passes during
  /// other work. The `unknown` tensors are not at hand yet.
  void preload(ValueRange unknown, function_ref<void()> body);

  /// Runs `body` with another number of lanes.
  template <typename Body>
  auto withLanes(int64_t lanes, Body body) {
    llvm::SaveAndRestore saved(indices.lanes, lanes);
    return body();
  }

  /// Covers `count` indices from `first` with vectors of each of `widths` in
  /// turn, and then the rest. `body` gets the indices, and their distance from
  /// `first`.
  void forEachVector(const LaneIndex &first, Term count,
                     ArrayRef<int64_t> widths,
                     function_ref<void(const LaneIndex &, Term)> body);

  /// Whether emit() takes the number of an element of `tensor` as its last
  /// index, when all others are 0.
  bool allowsFlatIndex(Value tensor) const {
    return flatTensors.contains(tensor);
  }

  Address getAddress(Value argument) const {
    return addresses.lookup(argument);
  }
  /// Follows one lane of a view that only rearranges an argument, or merges its
  /// axes. Returns the argument's address, and the bytes from there.
  std::pair<Address, Term> locateInArgument(Value view, Position position);
  Term getIndex(OpFoldResult index) override;

  /// The position in `whole` for `position` in its slice.
  std::optional<Position> locateInSlice(OffsetSizeAndStrideOpInterface slice,
                                        const llvm::SmallBitVector &dropped,
                                        ArrayRef<LaneIndex> position);

  /// The indices of the loops of `op` at `position` in a result, with 0 for the
  /// loops that reduce.
  Position locateLoops(linalg::LinalgOp op, unsigned result,
                       ArrayRef<LaneIndex> position);
  Term getLoopExtent(linalg::LinalgOp op, unsigned loop);
  Term emitOperand(Value tensor, AffineMap map, ArrayRef<LaneIndex> loops);
  /// `running` holds the outputs' values so far; if it is empty, they are read.
  KernelBuilder::Terms emitBody(linalg::LinalgOp op, ArrayRef<LaneIndex> loops,
                                ArrayRef<Term> running);

protected:
  /// Returns null if the lanes must be computed one by one.
  virtual Term emitUnpack(exec::UnpackOp op, ArrayRef<LaneIndex> position) = 0;
  /// Tells the runtime that the kernel's check `number`, from 1, has failed.
  virtual void recordFailure(int64_t number) = 0;
  /// The lanes, widest first and ending in 1, in which one thread reduces.
  virtual SmallVector<int64_t> getReductionWidths() const = 0;
  /// Whether neighbours that took different branches would wait for each other.
  virtual bool runsInLockstep() const { return false; }
  /// Comes before each load of consecutive lanes of an input.
  virtual void prepareLoad(Value argument, Address first) {}
  virtual void storeLanes(Term lanes, Type element, Address to,
                          int64_t alignment) {
    b.store(lanes, element, to, alignment);
  }

  Value getResult() const { return result; }

private:
  /// The values of a linalg body, and the indices among them that are known.
  struct Scope {
    DenseMap<Value, Term> values;
    DenseMap<Value, LaneIndex> indices;
    ArrayRef<LaneIndex> loops;
  };

  Term getArgumentExtent(BlockArgument tensor, int64_t axis) override;

  /// Each of these returns null if the lanes must be computed one by one.
  Term tryEmit(Value tensor, ArrayRef<LaneIndex> position);
  Term emitLoad(Value argument, ArrayRef<LaneIndex> position);
  std::optional<Position> locateBeforeCollapse(tensor::CollapseShapeOp op,
                                               ArrayRef<LaneIndex> position);
  Term emitCollapse(tensor::CollapseShapeOp op, ArrayRef<LaneIndex> position);
  Term emitExpand(tensor::ExpandShapeOp op, ArrayRef<LaneIndex> position);
  Term emitConcat(tensor::ConcatOp op, ValueRange parts, Position position);

  /// Builds a vector from `emitLane`, which gets a function from an index to
  /// its value in that lane, and the lane.
  using LaneOf = function_ref<LaneIndex(const LaneIndex &)>;
  Term emitLaneByLane(Type element, function_ref<Term(LaneOf, Term)> emitLane);

  // In StructuredOps.cpp.
  Term emitStructured(linalg::LinalgOp op, unsigned result,
                      ArrayRef<LaneIndex> position);

  KernelBuilder::Terms emitReduction(linalg::LinalgOp op, Position &loops,
                                     ArrayRef<unsigned> remaining,
                                     ArrayRef<Term> running,
                                     bool vectorizeLast);
  Term emitVectorReduction(linalg::LinalgOp op, Position &loops, unsigned loop,
                           Term running);

  // In ScalarOps.cpp.
  KernelBuilder::Terms emitBlock(Block &block, Scope &scope);
  void emitScalarOp(Operation *op, Scope &scope);
  void emitLoop(scf::ForOp loop, Scope &scope);
  void emitBranch(scf::IfOp op, Scope &scope);
  void emitInsert(tensor::InsertOp op, Scope &scope);

  Term emitGather(tensor::ExtractOp op, Scope &scope);
  Term lookUp(Value scalar, Scope &scope);
  std::optional<LaneIndex> lookUpIndex(Value index, Scope &scope);

  KernelBuilder &b;
  Value result;
  Address output;
  bool isInPlace = false;
  SmallVector<Operation *> checks;
  SmallVector<linalg::LinalgOp> rowValues;
  DenseSet<Value> flatTensors;
  DenseMap<Value, Address> addresses;
  DenseMap<Value, SmallVector<Term>> argumentExtents;
  /// The scalars outside any body.
  Scope outer;
  DenseMap<Value, Term> bound;
  /// A tensor and its lanes, by that tensor and a position.
  std::map<SmallVector<intptr_t>, std::pair<Value, Term>> emitted;
};

/// The rows of a matmul's left operand, which are all of its axes but the last.
class MatmulRows {
public:
  MatmulRows(KernelBuilder &b, ElementEmitter &elements, Value operand,
             Term::Operand batches)
      : elements(elements), extents(elements.getExtents(operand)) {
    extents.pop_back();
    total = b.multiply(extents);
    perBatch = total / batches;
  }

  /// The position of a row, counted over all batches.
  Position locate(Term row) const {
    return elements.indices.delinearize(elements.indices.uniform(row), extents)
        .value_or(Position());
  }

  Term total, perBatch;

private:
  ElementEmitter &elements;
  SmallVector<Term> extents;
};

/// Repeats an `arith` or `math` op on registers, any of which may be vectors.
Term repeatOp(KernelBuilder &b, Operation *op, ArrayRef<Term> operands);

/// Stands in for a dynamic extent when estimating costs.
inline constexpr int64_t typicalExtent = 256;

/// One loop of the reduction `op`. A float sum that grew one term at a time
/// would stop taking in small terms, so each block of steps and each loop
/// starts afresh.
using StepBody = function_ref<KernelBuilder::Terms(Term, ArrayRef<Term>)>;
KernelBuilder::Terms loopOverSteps(KernelBuilder &b, linalg::LinalgOp op,
                                   Term steps, ArrayRef<Term> running,
                                   StepBody body);

/// The loop of `op` along which most of its input lies in consecutive memory.
std::optional<unsigned> findContiguousLoop(linalg::LinalgOp op);

/// Whether `op` reduces along that loop, in a way that can be reordered.
bool reducesAcrossLanes(linalg::LinalgOp op);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_EMITTERS_ELEMENTEMITTER_H
