//===- GridBuilder.h - Builds the ops of a grid -----------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDBUILDER_H
#define QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDBUILDER_H

#include "GridSketch.h"

#include "quant-peft/Conversion/QuantPeftToLinalg/LoweringBuilder.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/IRMapping.h"

#include <map>

namespace mlir::quant_peft {

class GridBuilder {
public:
  /// A coordinate of the grid divided by `number`, or without an axis `number`.
  struct Index {
    std::optional<int64_t> axis;
    int64_t number = 0;
    auto operator<=>(const Index &) const = default;
  };
  using Indices = std::vector<Index>;

  explicit GridBuilder(func::FuncOp kernel)
      : result(kernel.front().getTerminator()->getOperand(0)),
        b(result.getLoc(), kernel.front().getTerminator()) {}

  FailureOr<GridSketch> run();

private:
  using Axes = SmallVector<int64_t>;
  using Element = std::pair<const void *, Indices>;
  enum class Phase : uint8_t { First, Each, Last };

  // Each kind of grid, in GridKinds.cpp.
  void buildMap();
  void buildExtremes(exec::MapGroupsOp op);
  void buildTake(exec::TakeOp op);
  void buildScatter(exec::ScatterOp op);
  void buildReduction(linalg::LinalgOp op);
  void buildDots(ArrayRef<linalg::LinalgOp> ops);
  /// Multiplies the current tiles of the inputs of `op`.
  tiled::AllocOp multiply(linalg::LinalgOp op, const Indices &loops,
                          std::array<int64_t, 3> axes);
  /// What the body of `op` makes of a `product` and a `running` sum.
  Value addProduct(linalg::LinalgOp op, const Indices &loops,
                   tiled::AllocOp product, Value running);

  // Structure.
  /// Adds an axis to the grid that is yet to start, and returns its coordinate.
  Index addAxis(OpFoldResult extent,
                GridSketch::Axis::Kind kind = GridSketch::Axis::Usual);
  Indices addAxes(Value tensor);
  /// Adds axes of extent 1 that bring `count` more up to two. The options apply
  /// to the axes after those.
  void addPadding(int64_t count);
  OpFoldResult getExtent(Value tensor, int64_t axis);
  OpFoldResult getLoopExtent(linalg::LinalgOp op, unsigned loop);
  void startGrid();
  void startTiles(Phase phase);
  Block *addBody(Operation *op);
  /// Adds a `compute` after those that `body` adds.
  void compute(function_ref<void()> body, const Axes &along = {});
  tiled::AllocOp allocate(Type element, int64_t slots);
  /// A buffer for blocks of `array`, and the map of its copies.
  std::pair<GridSketch::Window, AffineMap>
  addWindow(Value array, const Indices &at, int64_t slots = 2);
  tiled::AllocOp addTemporary(Type element, const Axes &axes);
  GridSketch::Window copyIn(Value array, const Indices &at, Value ids = {});
  /// The buffer of the result, which is at `identity`.
  GridSketch::Window addOutput();
  DenseI64ArrayAttr getEvery(const GridSketch::Window &window);
  Value load(tiled::AllocOp buffer);

  // Elements. These return a placeholder after an error.
  Value emit(Value tensor, const Indices &at);
  Value emitLoad(Value array, const Indices &at);
  /// `at` in a result of `op`, as the indices of its loops.
  Indices locateLoops(linalg::LinalgOp op, OpResult tensor, const Indices &at);
  /// Maps each argument of the body of `op` that is used and not yet mapped.
  void emitOperands(linalg::LinalgOp op, const Indices &loops,
                    IRMapping &values);
  Value emitStructured(linalg::LinalgOp op, OpResult tensor, const Indices &at);
  Value emitStaged(linalg::LinalgOp op, OpResult tensor, const Indices &at);
  Value emitDraw(exec::DrawOp op);
  /// Skips the ops that `values` has results for.
  Value emitBlock(Block &block, IRMapping &values, const Indices &loops,
                  unsigned number = 0);
  Term materialize(Index index);
  Indices apply(Operation *op, AffineMap map, const Indices &loops);
  Value refuse(Operation *op, const Twine &what, Type type);

  Value result;
  LoweringBuilder b;
  GridSketch sketch;
  SmallVector<OpFoldResult> extents;
  /// The position in the result.
  Indices identity;
  AffineMap outputMap;
  tiled::AllocOp output;
  /// Those that are being filled, and the values that the second has.
  tiled::TilesOp tiles;
  tiled::ComputeOp current;
  std::map<Element, Value> emitted;
  /// By the element, and by the axes of the `compute` that reads it.
  std::map<std::pair<Element, Axes>, GridSketch::Window> windows;
  /// How the last phase reads the result of each reduction.
  DenseMap<Value, std::function<Value()>> reduced;
  bool hasFailed = false;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_LIB_CONVERSION_EXECTOTILED_GRIDBUILDER_H
