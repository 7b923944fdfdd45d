//===- GridPrinter.h - A grid as one pallas_call ----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A copy and its wait become a BlockSpec, from which Pallas builds the same
// double-buffered pipeline. An accumulator becomes scratch memory, and a buffer
// that lives as long as a tile a variable.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GRIDPRINTER_H
#define QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GRIDPRINTER_H

#include "FunctionPrinter.h"

#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

namespace mlir::quant_peft::pallas {

/// A buffer that the kernel has a ref for.
struct Window {
  tiled::BufferType type;
  /// Both are null for an accumulator.
  Value array = {};
  AffineMap map = {};
  /// The grid's axes that the ref has. The last are those that the kernel
  /// computes along, and it indexes any others one element at a time.
  SmallVector<int64_t> axes = {};
  /// One, or one for each word of a pair.
  Texts refs = {};
  bool isInScalarMemory = false, isPicked = false;
  /// A value per group of rows would leave a block too few sublanes. Such rows
  /// get an axis of their own, before one of extent 1.
  bool keepsRowsApart = false;
  /// A value per group of lanes may not fill a block's lanes either. Such
  /// blocks lie along a new first axis.
  bool keepsLanesApart = false;

  int64_t getRowAxis() const { return axes.end()[-2]; }
  int64_t getExtent(int64_t axis) const { return type.getShape()[axis]; }
  std::optional<unsigned> findArrayAxis(int64_t axis) const {
    return map.getResultPosition(getAffineDimExpr(axis, map.getContext()));
  }
  /// The array's axes that the ref has, in the ref's order.
  SmallVector<int64_t> getArrayAxes() const;
  /// An entry for each axis, and `unit` for any that keeps rows apart.
  Texts spell(function_ref<std::string(int64_t)> getEntry,
              StringRef unit) const;
};

class GridPrinter {
public:
  GridPrinter(FunctionPrinter &function, tiled::GridOp grid, ArrayAttr messages)
      : function(function), out(function.out), scalars(function.scalars),
        grid(grid), rank(grid.getRank()), messages(messages) {}

  FailureOr<std::string> run(ArrayRef<Operation *> pending);

private:
  using Every = std::optional<ArrayRef<int64_t>>;

  // In GridCall.cpp.
  LogicalResult addWindows();
  LogicalResult addWindow(Value buffer, Window window, StringRef name);
  void checkBlock(const Window &window);
  /// Whether one block is all that is read along an axis that may be longer.
  bool isCut(const Window &window, unsigned arrayAxis);
  /// The array of `window`, or one `word` of it, with the axes of its ref.
  std::string arrange(const Window &window, size_t word);
  /// The reverse, for the result.
  std::string restore(const Window &window, std::string array,
                      const Texts &shape);
  std::string describeBlock(const Window &window);
  std::string printCall(StringRef kernel, const Texts &resultShape);
  /// Whether the result can have elements although `axis` has none.
  bool mayBeEmpty(int64_t axis);

  // In GridKernel.cpp.
  void printKernelBody(ArrayRef<Operation *> pending);
  /// Prints `body` under `pl.when`, unless there is no condition.
  void printWhen(const Texts &conditions, function_ref<void()> body);
  void printOp(Operation *op);
  void printPhase(tiled::TilesOp op);
  void printTiles(tiled::TilesOp op, int64_t axis);
  void printCompute(tiled::ComputeOp op);
  void printLoad(tiled::LoadOp op);
  void printStore(Operation *op, Value buffer, const Scalar &value);
  void checkGroups(tiled::LoadOp op);
  void printKeepExtreme(tiled::KeepExtremeOp op);
  void printDot(tiled::DotOp op);
  void printReduce(tiled::ReduceOp op);
  void printScatter(tiled::ScatterOp op);
  void printCheck(cf::AssertOp op);
  void printSeed(tiled::PrngSeedOp op);
  void printDraw(tiled::PrngRandomBitsOp op);
  Scalar getScalar(Value value);
  /// What a buffer that lives as long as a tile holds, in its whole shape.
  std::string readTemporary(Operation *op, Value buffer);
  std::string locateTile(Operation *op, const Window &window, Every every);
  /// `numbers` on the axes of the view.
  SmallVector<int64_t> inView(ArrayRef<int64_t> numbers) const;
  std::string getTileShape() const { return tuple(inView(tile)); }
  /// The elements of the tile that lie within the grid on `axes`, or "" for
  /// all.
  std::string getInside(ArrayRef<int64_t> axes);
  /// `values`, with `neutral` for the other elements.
  std::string mask(const std::string &values, ArrayRef<int64_t> axes,
                   StringRef neutral);
  bool isRagged(int64_t axis, int64_t unit) {
    int64_t extent = grid.getStaticExtents()[axis];
    return ShapedType::isDynamic(extent) || extent % unit;
  }

  InFlightDiagnostic warn() {
    return emitWarning(grid.getLoc(), "this kernel will not lower for a TPU: ");
  }
  void refuse(Operation *op, StringRef form) {
    if (!std::exchange(hasFailed, true))
      emitError(op->getLoc()) << form << " has no form in Pallas";
  }

  FunctionPrinter &function;
  PythonWriter &out;
  ScalarPrinter &scalars;
  tiled::GridOp grid;
  int64_t rank;
  ArrayAttr messages;
  /// The inputs, the result, and then the accumulators.
  llvm::MapVector<Value, Window> windows;
  Value output;
  /// Those that pick the blocks of a window, or null.
  Value ids;
  /// The refs of the arrays in scalar memory.
  llvm::MapVector<Value, std::string> scalarRefs;
  /// What the other buffers hold, and along which axes.
  DenseMap<Value, std::pair<Scalar, SmallVector<int64_t>>> temporaries;
  /// By axis: the grid's extent, the step's block, the tile's number within
  /// that, and its first element within the grid.
  Texts extents, blockIndex, tileIndex, corner;
  ArrayRef<int64_t> tile;
  /// The grid's axes that the current values have.
  SmallVector<int64_t> view;
  bool hasFailed = false, hasWarnedOfGroups = false;
};

} // namespace mlir::quant_peft::pallas

#endif // QUANT_PEFT_LIB_TARGET_TILED_PALLAS_GRIDPRINTER_H
