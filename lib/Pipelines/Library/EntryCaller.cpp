//===- EntryCaller.cpp - Call compiled code without the runtime -----------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "EntryCaller.h"

#include "quant-peft/Runtime/Format.h"

#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::quant_peft;
namespace format = qpf::format;

EntryCaller::EntryCaller(ModuleOp generated, ElementsAttr packed)
    : module(generated), b(generated.getLoc()),
      pointer(b.getType<LLVM::LLVMPointerType>()), word(b.getI64Type()),
      bytes(MemRefType::get(ShapedType::kDynamic, b.getI8Type())) {
  if (!packed)
    return;
  b.setInsertionPointToStart(module.getBody());
  weights = memref::GlobalOp::create(
      b, "qpf.weights", b.getStringAttr("private"),
      MemRefType::get(packed.getNumElements(), b.getI8Type()), packed,
      /*constant=*/true, b.getI64IntegerAttr(format::bufferAlignment));
}

LLVM::LLVMFuncOp EntryCaller::startFunction(StringRef name,
                                            ArrayRef<Type> arguments) {
  b.setInsertionPointToEnd(module.getBody());
  auto function = LLVM::LLVMFuncOp::create(
      b, name,
      LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(), arguments),
      LLVM::Linkage::Internal);
  b.setInsertionPointToStart(function.addEntryBlock(b));
  b.setInsertionPoint(LLVM::ReturnOp::create(b, ValueRange()));
  return function;
}

Address EntryCaller::allocateWords(int64_t count) {
  return {b, LLVM::AllocaOp::create(b, pointer, word, b.constant(word, count))};
}

Address EntryCaller::storeWords(ValueRange values) {
  Address stored = allocateWords(std::ssize(values));
  for (auto [index, value] : llvm::enumerate(values))
    store(value.getType().isIndex() ? b.term(value).to(word) : value,
          stored + index * wordBytes);
  return stored;
}

Address EntryCaller::getAddress(Value memref) {
  Term number =
      b.term(Value(memref::ExtractAlignedPointerAsIndexOp::create(b, memref)));
  return {b, LLVM::IntToPtrOp::create(b, pointer, number.to(word))};
}

Address EntryCaller::storeAddresses(ValueRange inputs, ValueRange results) {
  SmallVector<Value> addresses;
  for (Value memref : llvm::concat<Value>(inputs, results))
    addresses.push_back(getAddress(memref));
  return storeWords(addresses);
}

SmallVector<Value> EntryCaller::getDynamicExtents(Value memref) {
  SmallVector<Value> extents;
  for (auto [axis, extent] :
       llvm::enumerate(cast<MemRefType>(memref.getType()).getShape()))
    if (ShapedType::isDynamic(extent))
      extents.push_back(
          memref::DimOp::create(b, memref, static_cast<int64_t>(axis)));
  return extents;
}

Value EntryCaller::allocate(MemRefType type, ValueRange extents) {
  return memref::AllocOp::create(b, type, extents,
                                 b.getI64IntegerAttr(format::bufferAlignment));
}

Value EntryCaller::getWeights() {
  return memref::GetGlobalOp::create(b, weights.getType(), weights.getName());
}

Operation *EntryCaller::markManual(Operation *op) {
  op->setDiscardableAttr(
      bufferization::BufferizationDialect::kManualDeallocation,
      b.getUnitAttr());
  return op;
}

void EntryCaller::define(func::FuncOp function, const EntrySummary &entry,
                         size_t number) {
  auto find = [&](StringRef prefix) {
    auto found =
        module.lookupSymbol<LLVM::LLVMFuncOp>((prefix + Twine(number)).str());
    found.setLinkage(LLVM::Linkage::Internal);
    return found;
  };
  // In a loop of the host's, its stack would grow.
  function.setNoInline(true);
  b.setLoc(function.getLoc());
  b.setInsertionPointToStart(function.addEntryBlock());

  SmallVector<Value> inputExtents;
  for (Value input : function.getArguments())
    llvm::append_range(inputExtents, getDynamicExtents(input));
  auto types =
      llvm::map_to_vector(function.getResultTypes(), llvm::CastTo<MemRefType>);
  int64_t numExtents = 0;
  for (MemRefType type : types)
    numExtents += static_cast<int64_t>(type.getNumDynamicDims());
  Address extents = storeWords(inputExtents),
          resultExtents = allocateWords(numExtents);
  Term status = b.term(LLVM::CallOp::create(b, find(format::sizesSymbolPrefix),
                                            ValueRange{extents, resultExtents})
                           .getResult());
  for (auto [index, message] : llvm::enumerate(entry.shapeChecks))
    cf::AssertOp::create(b, status.equals(-1 - static_cast<int64_t>(index)) ^ 1,
                         message);

  SmallVector<Value> results;
  int64_t numRead = 0;
  for (MemRefType type : types) {
    SmallVector<Value> own(type.getNumDynamicDims());
    for (Value &extent : own)
      extent =
          b.load(b.getIndexType(), 1, resultExtents + numRead++ * wordBytes);
    results.push_back(allocate(type, own));
  }

  Address frame = allocateWords(sizeof(format::Frame) / wordBytes);
  store(extents, frame + offsetof(format::Frame, extents));
  bool checksData = !entry.dataChecks.empty();
  Term passed =
      run({find(format::runSymbolPrefix), frame, function.getArguments(),
           results, status.to(b.getIndexType()), checksData});
  if (checksData)
    cf::AssertOp::create(b, passed, llvm::join(entry.dataChecks, ", or "));
  func::ReturnOp::create(b, results);
}
