//===- SourceOp.cpp - An unverified StableHLO op --------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "SourceOp.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::quant_peft;

Type quant_peft::getSignless(Type type) {
  if (auto tensor = dyn_cast<RankedTensorType>(type))
    return tensor.clone(getSignless(tensor.getElementType()));
  if (auto integer = dyn_cast<IntegerType>(type))
    return IntegerType::get(type.getContext(), integer.getWidth());
  return type;
}

SmallVector<int64_t> quant_peft::getOtherAxes(int64_t rank,
                                              ArrayRef<int64_t> some,
                                              ArrayRef<int64_t> more) {
  return llvm::filter_to_vector(llvm::seq(rank), [&](int64_t axis) {
    return !llvm::is_contained(some, axis) && !llvm::is_contained(more, axis);
  });
}

Term quant_peft::getScalar(TensorBuilder &b, Value tensor) {
  return b.term(b.createOrFold<tensor::ExtractOp>(tensor, ValueRange()));
}

StringRef SourceOp::getKind() const {
  auto target = op->getAttrOfType<StringAttr>("call_target_name");
  if (target && target.getValue().starts_with("mhlo."))
    return target.getValue().split('.').second;
  return op->getName().stripDialect();
}

bool SourceOp::isUnsigned(size_t index) const {
  Type type = getElementTypeOrSelf(op->getOperand(index));
  return type.isUnsignedInteger() || type.isInteger(1);
}

RankedTensorType SourceOp::getResultType(size_t index) const {
  return cast<RankedTensorType>(getSignless(op->getResult(index).getType()));
}

bool SourceOp::expect(bool condition, const Twine &what) {
  if (!condition && std::exchange(valid, false))
    emitError(op->getLoc()) << "'" << op->getName() << "' expected " << what;
  return valid;
}

bool SourceOp::expectOperands(size_t count) {
  return expect(operands.size() == count && op->getNumResults() == 1,
                Twine(count) + " operands and one result");
}

bool SourceOp::expectAxes(std::initializer_list<ArrayRef<int64_t>> lists,
                          int64_t rank) {
  llvm::SmallDenseSet<int64_t> seen;
  for (ArrayRef<int64_t> list : lists)
    for (int64_t axis : list)
      expect(axis >= 0 && axis < rank && seen.insert(axis).second,
             "distinct axes within rank " + Twine(rank) + ", found " +
                 Twine(axis));
  return valid;
}

int64_t SourceOp::readInteger(StringRef name) {
  auto attribute = op->getAttrOfType<IntegerAttr>(name);
  if (!expect(attribute != nullptr, "an integer attribute '" + name + "'"))
    return 0;
  return attribute.getValue().trySExtValue().value_or(-1);
}

SmallVector<int64_t> SourceOp::readList(StringRef name) {
  Attribute attribute = op->getAttr(name);
  if (auto array = dyn_cast_if_present<DenseI64ArrayAttr>(attribute))
    return SmallVector<int64_t>(array.asArrayRef());
  // Exports from before 2024 have tensors here.
  auto elements = dyn_cast_if_present<DenseIntElementsAttr>(attribute);
  if (elements && elements.getElementType().isSignlessInteger(64))
    return llvm::to_vector(elements.getValues<int64_t>());
  expect(!attribute, "a list of integers in '" + name + "'");
  return {};
}

/// Text is the one form that real and opaque attributes share.
std::string SourceOp::print(StringRef name) const {
  std::string text;
  if (Attribute attribute = op->getAttr(name))
    llvm::raw_string_ostream(text) << attribute;
  return text;
}

SmallVector<int64_t> SourceOp::readField(StringRef name, StringRef field) {
  std::string text = print(name);
  expect(!text.empty(), "an attribute '" + name + "'");
  llvm::erase_if(text, llvm::isSpace);
  StringRef rest = StringRef(text).split(("<" + field + "=").str()).second;
  if (rest.empty())
    rest = StringRef(text).split(("," + field + "=").str()).second;

  SmallVector<int64_t> values;
  bool isList = rest.consume_front("[");
  while (valid && !rest.empty() && !rest.starts_with("]")) {
    expect(!rest.consumeInteger(10, values.emplace_back()),
           "integers in '" + field + "'");
    if (!isList || !rest.consume_front(","))
      break;
  }
  return values;
}

std::string SourceOp::readEnum(StringRef name) {
  return StringRef(print(name)).rtrim("> ").rsplit(' ').second.str();
}
