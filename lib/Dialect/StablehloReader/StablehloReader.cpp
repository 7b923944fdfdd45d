//===- StablehloReader.cpp - StableHLO syntax -----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/StablehloReader/StablehloReader.h"

#include "OpReader.h"

#include "mlir/IR/DialectImplementation.h"

using namespace mlir;
using namespace mlir::quant_peft;

namespace {
class SyntaxOnlyDialect : public Dialect {
public:
  SyntaxOnlyDialect(StringRef name, MLIRContext *context, TypeID id)
      : Dialect(name, context, id) {
    allowUnknownOperations();
    allowUnknownTypes();
  }

  Attribute parseAttribute(DialectAsmParser &parser, Type) const override {
    return OpaqueAttr::get(StringAttr::get(getContext(), getNamespace()),
                           parser.getFullSymbolSpec(),
                           NoneType::get(getContext()));
  }

  std::optional<ParseOpHook> getParseOperationHook(StringRef) const override {
    return ParseOpHook(readStablehloOp);
  }
};

struct StablehloDialect : SyntaxOnlyDialect {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(StablehloDialect)
  explicit StablehloDialect(MLIRContext *context)
      : SyntaxOnlyDialect(getDialectNamespace(), context,
                          TypeID::get<StablehloDialect>()) {}
  static StringRef getDialectNamespace() { return "stablehlo"; }
};

struct ChloDialect : SyntaxOnlyDialect {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(ChloDialect)
  explicit ChloDialect(MLIRContext *context)
      : SyntaxOnlyDialect(getDialectNamespace(), context,
                          TypeID::get<ChloDialect>()) {}
  static StringRef getDialectNamespace() { return "chlo"; }
};

struct SdyDialect : SyntaxOnlyDialect {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(SdyDialect)
  explicit SdyDialect(MLIRContext *context)
      : SyntaxOnlyDialect(getDialectNamespace(), context,
                          TypeID::get<SdyDialect>()) {}
  static StringRef getDialectNamespace() { return "sdy"; }
};
} // namespace

void quant_peft::registerStablehloReader(DialectRegistry &registry) {
  registry.insert<StablehloDialect, ChloDialect, SdyDialect>();
}
