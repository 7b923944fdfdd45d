//===- Dialect.cpp - The quant_peft dialect, for C ------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft-c/Dialect.h"

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/CAPI/Registration.h"

using namespace mlir;
using namespace mlir::quant_peft;

MLIR_DEFINE_CAPI_DIALECT_REGISTRATION(QuantPeft, quant_peft, QuantPeftDialect)

static MLIRContext *withDialect(MlirContext context) {
  unwrap(context)->loadDialect<QuantPeftDialect>();
  return unwrap(context);
}

MlirAttribute mlirQuantPeftSchemeAttrGet(MlirContext context,
                                         MlirStringRef text) {
  return wrap(SchemeAttr::fromString(
      [&] { return emitError(UnknownLoc::get(unwrap(context))); },
      withDialect(context), unwrap(text)));
}

bool mlirAttributeIsAQuantPeftScheme(MlirAttribute attribute) {
  return isa_and_present<SchemeAttr>(unwrap(attribute));
}

unsigned mlirQuantPeftSchemeAttrGetBits(MlirAttribute scheme) {
  return cast<SchemeAttr>(unwrap(scheme)).getBits();
}

int64_t mlirQuantPeftSchemeAttrGetGroupSize(MlirAttribute scheme) {
  auto unwrapped = cast<SchemeAttr>(unwrap(scheme));
  return unwrapped.isGrouped() ? unwrapped.getGroupSize() : 0;
}

MlirType mlirQuantPeftSchemeAttrGetScaleType(MlirAttribute scheme) {
  return wrap(cast<SchemeAttr>(unwrap(scheme)).getScaleType());
}

MlirType mlirQuantPeftKeyTypeGet(MlirContext context, MlirStringRef generator) {
  if (std::optional<Generator> known = symbolizeGenerator(unwrap(generator)))
    return wrap(KeyType::get(withDialect(context), *known));
  emitError(UnknownLoc::get(unwrap(context)))
      << "unknown generator '" << unwrap(generator) << "'";
  return {};
}

bool mlirTypeIsAQuantPeftKey(MlirType type) {
  return isa_and_present<KeyType>(unwrap(type));
}

MlirStringRef mlirQuantPeftKeyTypeGetGenerator(MlirType key) {
  return wrap(stringifyGenerator(cast<KeyType>(unwrap(key)).getGenerator()));
}
