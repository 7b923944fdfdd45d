//===- TensorBuilder.h - Linalg in a few words ------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_CODEGEN_BUILDERS_TENSORBUILDER_H
#define QUANT_PEFT_CODEGEN_BUILDERS_TENSORBUILDER_H

#include "quant-peft/Codegen/Builders/ScalarBuilder.h"
#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

namespace mlir::quant_peft {

/// Builds computations on tensors, of static or dynamic shape, from upstream
/// `linalg` and `tensor` ops.
class TensorBuilder : public ScalarBuilder {
public:
  using ScalarBuilder::ScalarBuilder;
  using Shape = SmallVector<OpFoldResult>;
  using Body = function_ref<Value(ArrayRef<Term>)>;
  using MultiBody = function_ref<SmallVector<Value>(ArrayRef<Term>)>;

  /// A tensor and how the loops index it.
  struct Access {
    Value tensor;
    SmallVector<AffineExpr> indices;
  };

  /// `tensor` indexed by the given loops.
  Access along(Value tensor, ArrayRef<int64_t> loops);
  /// `tensor` indexed by the first loops, in order.
  Access whole(Value tensor);
  /// Like whole(), but reading index 0 on each axis of extent 1.
  Access broadcasting(Value tensor);
  /// A scalar, or a tensor that broadcasts to the last of `numLoops` loops.
  Access trailing(Value value, int64_t numLoops);
  /// `tensor` indexed by the first loops, and then at fixed positions.
  Access selecting(Value tensor, ArrayRef<int64_t> last);

  Shape getShape(Value tensor);
  Shape getShape(ArrayRef<int64_t> extents);
  Term countElements(ArrayRef<OpFoldResult> shape);
  /// A constant if `isStatic`, which `extent` must then be.
  OpFoldResult toExtent(Term extent, bool isStatic);
  /// The position in loop `loop`, inside a body.
  Term loopIndex(int64_t loop);
  /// Those in the first `count` loops.
  SmallVector<Value> loopIndices(size_t count);
  Term extract(Value tensor, ValueRange indices);

  Value empty(ArrayRef<OpFoldResult> shape, Type elementType);
  Value fill(ArrayRef<OpFoldResult> shape, Value scalar);

  /// One loop per axis of `shape`. The body's result sets the element type.
  Value generate(ArrayRef<OpFoldResult> shape, ArrayRef<Access> inputs,
                 Body body);
  /// generate() over tensors of one shape.
  Value map(ValueRange inputs, Body body);
  /// Loops that do not index `inits` reduce. The body takes the inputs'
  /// elements, then the running values.
  ValueRange reduce(int64_t numLoops, ArrayRef<Access> inputs,
                    ArrayRef<Access> inits, MultiBody body);

  Value convert(Value tensor, Type elementType);
  /// Axis `i` of the result is axis `permutation[i]` of `tensor`.
  Value transpose(Value tensor, ArrayRef<int64_t> permutation);
  Value reshape(Value tensor, ArrayRef<OpFoldResult> shape);
  /// The dynamic extents of `shape` are those of `tensor`, in order.
  Value reshape(Value tensor, ArrayRef<int64_t> shape);
  Value reshape(Value tensor, std::initializer_list<int64_t> shape) {
    return reshape(tensor, ArrayRef(shape));
  }
  /// `tensor` as a `type` that knows more or less of its shape.
  Value castTo(Value tensor, Type type);
  /// Merges all axes into one.
  Value flatten(Value tensor);
  /// Merges the axes from `first` on, which must exist.
  Value mergeAxes(Value tensor, int64_t first);
  /// Replaces the last axis by `extents`, which have its number of elements.
  Value splitLastAxis(Value tensor, ArrayRef<OpFoldResult> extents);
  /// A stretch of one axis, which counts from the end if it is negative.
  Value slice(Value tensor, int64_t axis, Term first, OpFoldResult count);
  /// Surrounds a tensor with `scalar`.
  Value pad(Value tensor, Value scalar, ArrayRef<int64_t> low,
            ArrayRef<int64_t> high);

  /// A copy that stays one, and so is laid out or computed anew.
  Value barrier(Value tensor);
  /// The slices of `table` along its first axis at `ids`, which are clamped.
  Value lookUp(Value table, Value ids);
  /// Combines each update into the element of `data` whose row-major number
  /// `positions` holds at the same place.
  Value scatter(ScatterKind kind, Value data, Value positions, Value updates);
  /// The row-major number of an element, as an `i64`.
  Term linearize(ValueRange indices, ArrayRef<OpFoldResult> shape);
  Term linearize(ValueRange indices, ArrayRef<int64_t> shape) {
    return linearize(indices, getShape(shape));
  }

  /// Sums products in `sumType`. Integers are extended by their sign.
  Value contract(const Contraction &contraction, Value input, Value kernel,
                 Type sumType);
  /// Repeats `input` along new last axes, for the summed axes that only the
  /// kernel has. `contraction` gets their labels.
  Value repeatForKernel(Contraction &contraction, Value input, Value kernel);
  /// Adds `bias`, which has `biasLabels`, to `sum`, which has `labels`, and
  /// converts to `elementType`. `bias` may be null.
  Value addBias(Value sum, ArrayRef<unsigned> labels, Value bias,
                ArrayRef<unsigned> biasLabels, Type elementType);

  /// Branches to what `body` builds for the number below `count` that is
  /// nearest to `number`.
  SmallVector<Value> branchOn(Term number, int64_t count, TypeRange results,
                              function_ref<SmallVector<Value>(int64_t)> body);

  /// Fills a region of an `exec` op, and returns the types that it yields.
  SmallVector<Type> buildScalarRegion(Region &region, TypeRange arguments,
                                      MultiBody body);

private:
  std::unique_ptr<Block> buildBody(ArrayRef<Access> operands, MultiBody body);
  ValueRange createGeneric(int64_t numLoops, ArrayRef<Access> inputs,
                           ArrayRef<Access> inits, std::unique_ptr<Block> body);
};

/// The type in which products of these types are summed: f32, or f64.
Type getSumType(TypeRange types);

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_CODEGEN_BUILDERS_TENSORBUILDER_H
