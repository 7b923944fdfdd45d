//===- WeightPath.cpp - From stored data to a value -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/WeightPath.h"

#include "quant-peft/Analysis/LinalgMatchers.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace mlir::quant_peft;
using View = WeightPath::View;

/// Appends `view`, merged with the one before it where that is simple.
static void addView(WeightPath &path, View view) {
  if (!path.views.empty() && path.views.back().kind == view.kind &&
      view.kind != View::Slice) {
    View previous = path.views.pop_back_val();
    if (view.kind == View::Transpose)
      view.parameters = applyPermutation(previous.parameters, view.parameters);
  }
  if (view.kind == View::Transpose ? !isIdentityPermutation(view.parameters)
                                   : path.getShape() != ArrayRef(view.shape))
    path.views.push_back(std::move(view));
}

std::optional<WeightPath> WeightPath::trace(Value value) {
  WeightPath path;
  SmallVector<View> reversed;
  while (true) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    if (!type || !type.hasStaticShape() || !value.getDefiningOp())
      return std::nullopt;
    if (isa<WeightOp, arith::ConstantOp>(value.getDefiningOp()))
      break;

    SmallVector<int64_t> shape(type.getShape());
    auto slice = value.getDefiningOp<tensor::ExtractSliceOp>();
    if (Value reshaped = matchReshape(value)) {
      reversed.push_back({View::Reshape, shape, {}});
      value = reshaped;
    } else if (auto transposed = matchTranspose(value)) {
      reversed.push_back({View::Transpose, shape, transposed->second});
      value = transposed->first;
    } else if (Value converted =
                   matchUnary<arith::ExtFOp, arith::TruncFOp>(value)) {
      path.conversions.insert(path.conversions.begin(), type.getElementType());
      value = converted;
    } else if (slice && slice->getNumOperands() == 1) {
      View view{View::Slice, llvm::to_vector(slice.getStaticSizes()),
                llvm::to_vector(slice.getStaticOffsets())};
      llvm::append_range(view.parameters, slice.getStaticStrides());
      reversed.append({{View::Reshape, shape, {}}, view});
      value = slice.getSource();
    } else {
      return std::nullopt;
    }
  }
  path.source = value;
  for (View &view : llvm::reverse(reversed))
    addView(path, std::move(view));
  return path;
}

StringRef WeightPath::getName() const {
  auto weight = source.getDefiningOp<WeightOp>();
  return weight ? weight.getName() : "";
}

DictionaryAttr WeightPath::getOrigin() const {
  return source.getDefiningOp()->getAttrOfType<DictionaryAttr>(originAttrName);
}

StringRef WeightPath::getOriginalName() const {
  DictionaryAttr origin = getOrigin();
  StringAttr name = origin ? origin.getAs<StringAttr>("weight") : nullptr;
  return name ? name.getValue() : getName();
}

ArrayRef<int64_t> WeightPath::getShape() const {
  return views.empty() ? getTensorType(source).getShape()
                       : ArrayRef(views.back().shape);
}

void WeightPath::dropExactConversions() {
  while (!conversions.empty()) {
    Type before = conversions.size() > 1
                      ? conversions.end()[-2]
                      : getTensorType(source).getElementType();
    if (before.getIntOrFloatBitWidth() >=
        conversions.back().getIntOrFloatBitWidth())
      return;
    conversions.pop_back();
  }
}

Attribute WeightPath::getKey() const {
  Builder builder(source.getContext());
  auto weight = source.getDefiningOp<WeightOp>();
  SmallVector<Attribute> parts = {
      weight ? Attribute(weight.getNameAttr())
             : source.getDefiningOp<arith::ConstantOp>().getValue(),
      builder.getTypeArrayAttr(conversions)};
  for (const View &view : views)
    parts.append({builder.getDenseI64ArrayAttr(view.shape),
                  builder.getDenseI64ArrayAttr(view.parameters)});
  return builder.getArrayAttr(parts);
}

Value WeightPath::materialize(TensorBuilder &builder) const {
  Value value = source;
  for (const View &view : views) {
    ArrayRef<int64_t> parameters = view.parameters;
    if (view.kind == View::Reshape)
      value = builder.reshape(value, view.shape);
    else if (view.kind == View::Transpose)
      value = builder.transpose(value, parameters);
    else
      value = tensor::ExtractSliceOp::create(
          builder, value,
          builder.getShape(parameters.take_front(view.shape.size())),
          builder.getShape(view.shape),
          builder.getShape(parameters.take_back(view.shape.size())));
  }
  for (Type type : conversions)
    value = builder.convert(value, type);
  return value;
}

Attribute quant_peft::getQuantizationKey(const WeightPath &path,
                                         SchemeAttr scheme,
                                         ArrayRef<int64_t> axes) {
  Builder builder(scheme.getContext());
  return builder.getArrayAttr(
      {path.getKey(), scheme, builder.getDenseI64ArrayAttr(axes)});
}

Value quant_peft::skipPrecomputed(Value value) {
  Value source = value;
  while (!WeightPath::trace(source)) {
    Operation *op = source.getDefiningOp();
    if (!matchReshape(source) && !(op && op->hasAttr(precomputedAttrName)))
      return value;
    source = op->getOperand(0);
  }
  return source;
}

Value quant_peft::skipReordering(Value value, StringRef what) {
  Operation *op = value.getDefiningOp();
  if (auto mark = op ? op->getAttrOfType<StringAttr>(reorderAttrName) : nullptr;
      mark && mark == what)
    op->walk([&](tensor::ExtractOp read) { value = read.getTensor(); });
  return value;
}
