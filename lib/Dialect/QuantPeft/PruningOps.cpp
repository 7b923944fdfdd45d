//===- PruningOps.cpp - Pruning optimizer state ---------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace mlir::quant_peft;

FailureOr<PruneMethod>
quant_peft::parsePruneMethodName(StringRef name,
                                 function_ref<InFlightDiagnostic()> emitError) {
  if (std::optional<PruneMethod> method = symbolizePruneMethod(name))
    return *method;
  return emitError() << "Unknown prune_method '" << name
                     << "'; expected magnitude, random or reset";
}

double quant_peft::getDefaultRatio(PruneMethod method) {
  return method == PruneMethod::Reset ? 0.999 : 0.9;
}

static LogicalResult verifyRatio(Operation *op, FloatAttr ratio) {
  double value = ratio ? ratio.getValueAsDouble() : 0;
  if (!(value >= 0 && value <= 1))
    return op->emitOpError("has ratio ") << value << ", expected one in [0, 1]";
  return success();
}

static LogicalResult verifyCodes(Operation *op, const Twine &role,
                                 std::optional<Signedness> signedness,
                                 int64_t zero) {
  if (!signedness)
    return op->emitOpError("needs 'as signed' or 'as unsigned' for the 8-bit ")
           << role;
  int64_t low = signedness == Signedness::Signed ? -128 : 0;
  if (zero < low || zero > low + 255)
    return op->emitOpError("has the zero code ")
           << zero << " for the " << role << ", expected one in [" << low
           << ", " << low + 255 << "]";
  return success();
}

static bool isKey(Value source) {
  return isa<KeyType>(getElementTypeOrSelf(source));
}

static LogicalResult verifySource(Operation *op, Value source, Value pruned) {
  RankedTensorType draws = getTensorType(source);
  if (!isKey(source) && failed(verifyCompatibleShape(draws, pruned.getType())))
    return op->emitOpError("has draws of type ")
           << draws << ", expected "
           << draws.clone(getTensorType(pruned).getShape());
  return success();
}

//===----------------------------------------------------------------------===//
// PruneOp
//===----------------------------------------------------------------------===//

LogicalResult PruneOp::inferReturnTypes(MLIRContext *context,
                                        std::optional<Location>,
                                        Adaptor adaptor,
                                        SmallVectorImpl<Type> &types) {
  types.push_back(adaptor.getInput().getType());
  if (adaptor.getMethod() == PruneMethod::Magnitude)
    types.push_back(RankedTensorType::get({}, Float32Type::get(context)));
  return success();
}

LogicalResult PruneOp::verify() {
  RankedTensorType type = getInput().getType();
  bool byMagnitude = getMethod() == PruneMethod::Magnitude;
  if (failed(verifyRatio(*this, getRatioAttr())))
    return failure();
  if (byMagnitude != !getSource())
    return emitOpError("by '")
           << stringifyEnum(getMethod()) << "' "
           << (byMagnitude ? "takes no" : "needs a") << " key or draws";
  if (byMagnitude && llvm::is_contained(type.getShape(), 0))
    return emitOpError("cannot find a threshold in the empty ") << type;
  if (getSource() && failed(verifySource(*this, getSource(), getInput())))
    return failure();
  if (type.getElementType().isInteger())
    return verifyCodes(*this, "input", getSignedness(), getZeroCode());
  if (getSignedness() || getZeroCode())
    return emitOpError("has an input of ")
           << type.getElementType() << ", but 'as' and 'zero' are for 'i8'";
  return success();
}

//===----------------------------------------------------------------------===//
// ResetOptimizerOp
//===----------------------------------------------------------------------===//

LogicalResult ResetOptimizerOp::inferReturnTypes(MLIRContext *,
                                                 std::optional<Location>,
                                                 Adaptor adaptor,
                                                 SmallVectorImpl<Type> &types) {
  llvm::append_range(types, adaptor.getState().getTypes());
  return success();
}

SmallVector<SmallVector<SelectedState>> ResetOptimizerOp::getMaskGroups() {
  llvm::StringMap<unsigned> unselected;
  for (auto [index, name] :
       llvm::enumerate(getNames().getAsValueRange<StringAttr>()))
    if (!llvm::is_contained(getTensorType(getState()[index]).getShape(), 0))
      unselected[name] = index;

  SmallVector<SmallVector<SelectedState>> groups;
  for (StringRef param : getParams().getAsValueRange<StringAttr>()) {
    size_t groupsBefore = groups.size();
    for (auto [index, key] :
         llvm::enumerate(getKeys().getAsValueRange<StringAttr>())) {
      for (const char *separator : {"/", "."}) {
        auto found = unselected.find((param + separator + key).str());
        if (found == unselected.end())
          continue;
        if (!getSharedMask() || groups.size() == groupsBefore)
          groups.emplace_back();
        groups.back().push_back({found->second, static_cast<unsigned>(index)});
        unselected.erase(found);
      }
    }
  }
  return groups;
}

static LogicalResult verifyLists(ResetOptimizerOp op) {
  if (op.getNames().size() != op.getState().size())
    return op.emitOpError("has ") << op.getNames().size() << " names, expected "
                                  << op.getState().size();
  for (auto [role, list] : {std::pair("name", op.getNames()),
                            std::pair("parameter", op.getParams()),
                            std::pair("key", op.getKeys())}) {
    DenseSet<Attribute> seen;
    for (Attribute entry : list)
      if (!seen.insert(entry).second)
        return op.emitOpError("lists the ") << role << " " << entry << " twice";
  }
  size_t codes = op.getZeroCodes().size();
  if (codes && codes != op.getKeys().size())
    return op.emitOpError("has ")
           << codes << " zero codes, expected " << op.getKeys().size()
           << ": one for each key";
  return success();
}

static LogicalResult verifyGroup(ResetOptimizerOp op,
                                 ArrayRef<SelectedState> group) {
  Type first = op.getState()[group.front().operand].getType();
  for (SelectedState state : group) {
    RankedTensorType type = getTensorType(op.getState()[state.operand]);
    std::string role = ("state '" + op.getStateName(state) + "'").str();
    Type element = type.getElementType();
    if (element.isSignlessInteger(8)) {
      if (failed(
              verifyCodes(op, role, op.getSignedness(), op.getZeroCode(state))))
        return failure();
    } else if (!isa<Float16Type, BFloat16Type, Float32Type, Float64Type>(
                   element)) {
      return op.emitOpError("cannot prune the ")
             << role << " of " << element << ", expected floats or 'i8'";
    }
    if (failed(verifyCompatibleShape(type, first)))
      return op.emitOpError("cannot share the mask of ")
             << first << " with the " << role << " of type " << type;
  }
  return success();
}

LogicalResult ResetOptimizerOp::verify() {
  if (failed(verifyRatio(*this, getRatioAttr())) || failed(verifyLists(*this)))
    return failure();
  SmallVector<SmallVector<SelectedState>> groups = getMaskGroups();
  for (ArrayRef<SelectedState> group : groups)
    if (failed(verifyGroup(*this, group)))
      return failure();

  OperandRange sources = getSources();
  if (getMethod() == PruneMethod::Magnitude)
    return sources.empty()
               ? success()
               : emitOpError("by 'magnitude' takes no key or draws");
  if (sources.size() == 1 && isKey(sources.front()))
    return success();
  if (sources.size() != groups.size() || llvm::any_of(sources, isKey))
    return emitOpError("has ")
           << sources.size() << " keys or draws, expected one key or "
           << groups.size() << " tensors of draws";
  for (auto [source, group] : llvm::zip(sources, groups))
    if (failed(verifySource(*this, source, getState()[group.front().operand])))
      return failure();
  return success();
}
