//===- Scheme.cpp - The scheme attribute ----------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Dialect/QuantPeft/QuantPeft.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace mlir::quant_peft;

SchemeAttr SchemeAttr::fromString(function_ref<InFlightDiagnostic()> emitError,
                                  MLIRContext *context, StringRef text) {
  auto reject = [&](const Twine &why) {
    emitError() << "invalid scheme '" << text << "': " << why;
    return SchemeAttr();
  };
  std::string lowerCase = text.lower();
  SmallVector<StringRef> parts;
  StringRef(lowerCase).split(parts, ':');
  std::optional<CodeFormat> format = symbolizeCodeFormat(parts.front().trim());
  if (!format)
    return reject("expected int4, int8, q4_0 or sfp8");

  Builder builder(context);
  if (format == CodeFormat::Q4_0) {
    if (parts.size() > 1)
      return reject("q4_0 takes no options");
    return get(context, *format, Granularity::Group, ggmlBlockSize,
               builder.getF16Type());
  }

  Granularity granularity = Granularity::LastAxis;
  int32_t groupSize = 0;
  FloatType scaleType;
  for (StringRef option : llvm::drop_begin(parts)) {
    StringRef key = option.split('=').first.trim();
    StringRef value = option.split('=').second.trim();
    if (key == "scale") {
      if (format == CodeFormat::Sfp8)
        return reject("sfp8 always has f32 scales");
      FloatType named = llvm::StringSwitch<FloatType>(value)
                            .Case("f32", builder.getF32Type())
                            .Case("bf16", builder.getBF16Type())
                            .Case("f16", builder.getF16Type())
                            .Default({});
      if (!named || std::exchange(scaleType, named))
        return reject("expected one scale type: f32, bf16 or f16");
      continue;
    }
    if (key != "group" && option.trim() != "channel")
      return reject("unknown option '" + option +
                    "'; expected channel, group=N or scale=T");
    if (granularity != Granularity::LastAxis)
      return reject("expected at most one of channel and group=N");
    granularity = key == "group" ? Granularity::Group : Granularity::Channel;
    if (key == "group" && (value.getAsInteger(10, groupSize) || groupSize < 1))
      return reject("the group size must be a positive integer");
  }
  return get(context, *format, granularity, groupSize,
             scaleType ? scaleType : builder.getF32Type());
}

std::string SchemeAttr::str() const {
  std::string text = stringifyCodeFormat(getFormat()).str();
  if (getFormat() == CodeFormat::Q4_0)
    return text;
  llvm::raw_string_ostream stream(text);
  if (getGranularity() == Granularity::Channel)
    stream << ":channel";
  if (isGrouped())
    stream << ":group=" << getGroupSize();
  if (!getScaleType().isF32())
    stream << ":scale=" << getScaleType();
  return text;
}

Attribute SchemeAttr::parse(AsmParser &parser, Type) {
  SMLoc start = parser.getCurrentLocation();
  StringRef word;
  if (parser.parseLess() || parser.parseKeyword(&word))
    return {};
  std::string text = word.str();
  while (succeeded(parser.parseOptionalColon())) {
    if (parser.parseKeyword(&word))
      return {};
    text += (":" + word).str();
    if (failed(parser.parseOptionalEqual()))
      continue;
    int64_t number = 0;
    if (succeeded(parser.parseOptionalKeyword(&word)))
      text += ("=" + word).str();
    else if (succeeded(parser.parseInteger(number)))
      text += "=" + std::to_string(number);
    else
      return {};
  }
  if (parser.parseGreater())
    return {};
  return fromString([&] { return parser.emitError(start); },
                    parser.getContext(), text);
}

void SchemeAttr::print(AsmPrinter &printer) const {
  printer << '<' << str() << '>';
}

SmallVector<int64_t> SchemeAttr::getScaleShape(ArrayRef<int64_t> shape,
                                               ArrayRef<int64_t> axes) const {
  SmallVector<int64_t> scaleShape(shape);
  for (int64_t axis : axes)
    scaleShape[axis] = 1;
  if (isGrouped()) {
    SmallVector<int64_t> extents =
        llvm::map_to_vector(axes, [&](int64_t axis) { return shape[axis]; });
    scaleShape[axes.back()] =
        ShapedType::isDynamicShape(extents)
            ? ShapedType::kDynamic
            : llvm::divideCeilSigned(ShapedType::getNumElements(extents),
                                     getGroupSize());
  }
  return scaleShape;
}
