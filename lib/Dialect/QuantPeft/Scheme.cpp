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

/// Of a format without options.
static Scaling getDefaultScaling(CodeFormat format) {
  switch (format) {
  case CodeFormat::Int4:
  case CodeFormat::Int8:
  case CodeFormat::Sfp8:
    return Scaling::Divisor;
  case CodeFormat::Q4_0:
  case CodeFormat::Q8_0:
  case CodeFormat::Nf4:
    return Scaling::Step;
  case CodeFormat::Q4_1:
    return Scaling::StepAndMinimum;
  }
  llvm_unreachable("unknown code format");
}

SchemeAttr SchemeAttr::get(MLIRContext *context, CodeFormat format,
                           Granularity granularity, int64_t groupSize,
                           FloatType scaleType) {
  return get(context, format, granularity, groupSize, scaleType,
             getDefaultScaling(format));
}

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
    return reject("expected int4, int8, nf4, q4_0, q4_1, q8_0 or sfp8");

  Builder builder(context);
  if (SchemeAttr blocks = get(context, *format, Granularity::Group,
                              ggmlBlockSize, builder.getF16Type());
      blocks.isFromGgml())
    return parts.size() > 1 ? reject(blocks.str() + " takes no options")
                            : blocks;

  bool isInteger = format == CodeFormat::Int4 || format == CodeFormat::Int8;
  Scaling scaling = getDefaultScaling(*format);
  Granularity granularity = Granularity::LastAxis;
  int32_t groupSize = 0;
  FloatType scaleType;
  for (StringRef option : llvm::drop_begin(parts)) {
    StringRef key = option.split('=').first.trim();
    StringRef value = option.split('=').second.trim();
    if (option.trim() == "asym") {
      if (!isInteger)
        return reject("only int4 and int8 take asym");
      if (std::exchange(scaling, Scaling::StepAndZeroPoint) ==
          Scaling::StepAndZeroPoint)
        return reject("asym is given twice");
      continue;
    }
    if (key == "scale" || key == "step") {
      if (format == CodeFormat::Sfp8)
        return reject("sfp8 always has f32 scales");
      FloatType named = llvm::StringSwitch<FloatType>(value)
                            .Case("f32", builder.getF32Type())
                            .Case("bf16", builder.getBF16Type())
                            .Case("f16", builder.getF16Type())
                            .Default({});
      if (!named || std::exchange(scaleType, named))
        return reject("expected one scale type: f32, bf16 or f16");
      if (key == "step" && scaling == Scaling::Divisor)
        scaling = Scaling::Step;
      continue;
    }
    if (key != "group" && option.trim() != "channel")
      return reject("unknown option '" + option +
                    "'; expected asym, channel, group=N, scale=T or step=T");
    if (granularity != Granularity::LastAxis)
      return reject("expected at most one of channel and group=N");
    granularity = key == "group" ? Granularity::Group : Granularity::Channel;
    if (key == "group" && (value.getAsInteger(10, groupSize) || groupSize < 1))
      return reject("the group size must be a positive integer");
  }
  if (format == CodeFormat::Nf4 && granularity == Granularity::LastAxis)
    std::tie(granularity, groupSize) =
        std::pair(Granularity::Group, nf4::defaultGroupSize);
  return get(context, *format, granularity, groupSize,
             scaleType ? scaleType : builder.getF32Type(), scaling);
}

std::string SchemeAttr::str() const {
  std::string text = stringifyCodeFormat(getFormat()).str();
  if (isFromGgml())
    return text;
  llvm::raw_string_ostream stream(text);
  if (getGranularity() == Granularity::Channel)
    stream << ":channel";
  if (isGrouped() &&
      !(isNormalFloat() && getGroupSize() == nf4::defaultGroupSize))
    stream << ":group=" << getGroupSize();
  if (hasZeroPoint())
    stream << ":asym";
  if (getScaling() == Scaling::Step && !isNormalFloat())
    stream << ":step=" << getScaleType();
  else if (!getScaleType().isF32())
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

SmallVector<int64_t> SchemeAttr::getGroupsShape(ArrayRef<int64_t> shape,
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

SmallVector<int64_t> SchemeAttr::getScaleShape(ArrayRef<int64_t> shape,
                                               ArrayRef<int64_t> axes) const {
  SmallVector<int64_t> scaleShape = getGroupsShape(shape, axes);
  if (hasOffsets())
    scaleShape.push_back(getNumScaleParts());
  return scaleShape;
}
