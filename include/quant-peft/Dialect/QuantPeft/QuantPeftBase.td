//===- QuantPeftBase.td - Dialect and scheme ---------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTBASE_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def QuantPeft_Dialect : Dialect {
  let name = "quant_peft";
  let cppNamespace = "::mlir::quant_peft";
  let summary = "Layers and their low-bit forms";
  let description = [{
    Dense, Einsum and embedding layers on tensors, and the ops that quantize
    their weights. Scales are operands, not parts of a type, so they can be
    computed, stored and trained like any other tensor.
  }];
  let useDefaultAttributePrinterParser = 1;
}

class QuantPeft_Op<string mnemonic, list<Trait> traits = []>
    : Op<QuantPeft_Dialect, mnemonic, !listconcat([Pure], traits)>;

def QuantPeft_FloatTensor : RankedTensorOf<[F16, BF16, F32, F64]>;
def QuantPeft_CodeTensor : RankedTensorOf<[I<4>, I8]>;
def QuantPeft_IdTensor : RankedTensorOf<[AnySignlessInteger, Index]>;

def QuantPeft_CodeFormat : I32Enum<"CodeFormat", "how values become codes", [
    I32EnumCase<"Int4", 0, "int4">,
    I32EnumCase<"Int8", 1, "int8">,
    I32EnumCase<"Q4_0", 2, "q4_0">]> {
  let cppNamespace = "::mlir::quant_peft";
}

def QuantPeft_Granularity : I32Enum<"Granularity", "what shares a scale", [
    I32EnumCase<"LastAxis", 0>,
    I32EnumCase<"Channel", 1>,
    I32EnumCase<"Group", 2>]> {
  let cppNamespace = "::mlir::quant_peft";
}

def QuantPeft_SchemeAttr : AttrDef<QuantPeft_Dialect, "Scheme"> {
  let mnemonic = "scheme";
  let summary = "How a tensor is quantized";
  let description = [{
    The one description that simulation, quantization and packing all read. It
    is spelled as on the command line: a format, then options after colons.

    | Format | Codes | Rounding | Value |
    |---|---|---|---|
    | `int4`, `int8` | -8..7, -128..127 | nearest, ties to even | `code / scale` |
    | `q4_0` | -8..7, in groups of 32 | nearest, ties up | `code * scale` |

    | Option of `int4` and `int8` | Meaning |
    |---|---|
    | none | A layer gets one scale per index of its last output axis |
    | `:channel` | A layer gets one scale per output element |
    | `:group=N` | One scale per N values along the contraction |
    | `:scale=T` | Scales have, and codes are computed in, `f32`, `bf16` or `f16` |

    No format has a zero point.

    ```mlir
    #quant_peft.scheme<int4:group=128>
    ```
  }];
  let parameters = (ins "CodeFormat":$format, "Granularity":$granularity,
                        "int64_t":$groupSize, "FloatType":$scaleType);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    /// Parses the command-line spelling.
    static SchemeAttr fromString(function_ref<InFlightDiagnostic()> emitError,
                                 MLIRContext *context, StringRef text);
    std::string str() const;

    unsigned getBits() const { return getFormat() == CodeFormat::Int8 ? 8 : 4; }
    IntegerType getCodeType() const {
      return IntegerType::get(getContext(), getBits());
    }
    int getMaxCode() const { return (1 << (getBits() - 1)) - 1; }
    int getMinCode() const { return -getMaxCode() - 1; }
    bool isGrouped() const { return getGranularity() == Granularity::Group; }

    /// Whether a value is `code / scale` rather than `code * scale`.
    bool dividesByScale() const { return getFormat() != CodeFormat::Q4_0; }

    /// The shape of the scales when `axes`, which ascend, share them. Groups
    /// run over those axes in row-major order and are counted on the last.
    SmallVector<int64_t> getScaleShape(ArrayRef<int64_t> shape,
                                       ArrayRef<int64_t> axes) const;
  }];
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTBASE_TD
