//===- Globals.cpp - The constants and weights of a Pallas module ---------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Globals.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::quant_peft;
using namespace mlir::quant_peft::pallas;

FailureOr<GlobalArrays> pallas::embedGlobals(ModuleOp module,
                                             PythonWriter &out) {
  GlobalArrays arrays;
  for (auto global : module.getOps<exec::GlobalOp>()) {
    if (!global.getOps<WeightOp>().empty())
      return emitError(global.getLoc(),
                       "a Pallas module holds no named weight; use "
                       "quant-peft-compile --to-pallas --packed-weights FILE");
    WeightStore none;
    QuantizationErrors errors;
    Evaluator evaluator(none, errors);
    FailureOr<HostTensor> tensor = evaluator.evaluate(global.getValue());
    if (failed(tensor))
      return failure();
    DenseElementsAttr data = tensor->toAttribute();
    Type element = data.getElementType();
    Texts numbers;
    if (element.isFloat())
      numbers = llvm::map_to_vector(data.getValues<APFloat>(), spellFloat);
    else
      numbers =
          llvm::map_to_vector(data.getValues<APInt>(), [](const APInt &number) {
            return std::to_string(number.getSExtValue());
          });
    SmallVector<int64_t> shape(data.getType().getShape());
    if (isPair(element))
      shape.push_back(2);
    out.line("");
    std::string name = out.bind(
        format(isPair(element)
                   ? "np.array([{0}], np.int64).view(np.int32).reshape({2})"
                   : "np.array([{0}], {1}).reshape({2})",
               list(numbers), getStoredDtype(element), tuple(shape)),
        global.getName());
    arrays[global.getSymNameAttr()] = format("jnp.asarray({0})", name);
  }
  return arrays;
}

/// After the weight that it comes from.
static std::string nameGlobal(exec::GlobalOp global) {
  auto sources = global.getOps<WeightOp>();
  std::string name =
      sources.empty() ? "constant" : (*sources.begin()).getName().str();
  if (!global.getOps<QuantizeOp>().empty())
    name +=
        getElementTypeOrSelf(global.getValue()).isFloat() ? ".scale" : ".codes";
  return llvm::json::isUTF8(name) ? name : llvm::json::fixUTF8(name);
}

/// Two codes to a byte, the first in its low half.
static std::string packNibbles(qpf::Bytes codes) {
  std::string packed(llvm::divideCeil(codes.size(), 2), 0);
  for (auto [index, code] : llvm::enumerate(codes))
    packed[index / 2] |= (code & 15) << index % 2 * 4;
  return packed;
}

FailureOr<GlobalArrays> pallas::packGlobals(ModuleOp module, PythonWriter &out,
                                            PallasWeights &weights) {
  GlobalArrays arrays;
  std::map<std::string, exec::GlobalOp> globals;
  std::map<std::string, qpf::TensorSpec> specs;
  Texts entries;
  for (auto global : module.getOps<exec::GlobalOp>()) {
    std::string stem = nameGlobal(global), name = stem;
    for (int number = 1; !globals.try_emplace(name, global).second; ++number)
      name = format("{0}.{1}", stem, number);
    RankedTensorType type = getTensorType(global.getValue());
    Type element = type.getElementType(),
         byte = IntegerType::get(module.getContext(), 8);
    specs[name] =
        element.isInteger(4)
            ? getTensorSpec(
                  type.clone(llvm::divideCeilSigned(type.getNumElements(), 2),
                             byte),
                  /*isUnsigned=*/true)
            : getTensorSpec(type);
    SmallVector<int64_t> shape(type.getShape());
    if (isPair(element))
      shape.push_back(2);
    entries.push_back(format("{0}: ({1}, {2}),", quote(name), tuple(shape),
                             getStoredDtype(element)));
    arrays[global.getSymNameAttr()] = format(
        "take({0}, {1}[{0}], *WEIGHTS[{0}])", quote(name), weightsParameter);
  }
  out.line("\n\nWEIGHTS = {");
  for (const std::string &entry : entries)
    out.line("    " + entry);
  out.line("}\n\n");
  out.indent("def load_weights(stored)", [&] {
    out.line(
        quote("From the arrays of the safetensors file of packed weights."));
    out.line("return {name: unpack(stored[name], *kind) for name, kind in "
             "WEIGHTS.items()}");
  });

  qpf::Result<qpf::SafetensorsLayout> layout =
      qpf::layOutSafetensors(specs, {});
  if (!layout)
    return emitError(module.getLoc(), layout.getMessage());
  uint64_t length = layout->header.size();
  weights.file.append(
      {reinterpret_cast<const char *>(&length), sizeof(length)});
  weights.file.append(layout->header);
  for (const std::string &name : layout->order) {
    Evaluator evaluator(weights.store, weights.errors);
    FailureOr<HostTensor> tensor = evaluator.evaluate(globals[name].getValue());
    if (failed(tensor))
      return failure();
    if (tensor->getType().getElementType().isInteger(4))
      weights.file.append(packNibbles(tensor->getBytes()));
    else
      weights.file.append(tensor->signExtend().getBytes());
  }
  weights.bytes = layout->dataBytes;
  return arrays;
}
