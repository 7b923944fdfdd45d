//===- QuantizationOps.td - Codes and scales ---------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTIZATIONOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTIZATIONOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_QuantizeOp : QuantPeft_Op<"quantize", [InferTypeOpAdaptor]> {
  let summary = "Turns floats into integer codes and scales";
  let description = [{
    Elements whose indices differ only on `axes` share a scale, or, under a
    grouped scheme, are split into groups in row-major order; the last group may
    be short. The op finds each scale from the largest magnitude, or with offsets
    from the range, unless it is given `scale`, which it then returns as its second
    result.

    Codes saturate, and NaN gives 0. Under a scheme that divides by its scales,
    elements that are all zero or subnormal get the scale 1.

    Rules:
    1. `axes` ascend and lie within the input's rank.
    2. No axis in `axes` is empty. Under a grouped scheme there is at least one,
       and only the first may be dynamic.
    3. The scheme has codes, which `sfp8` has not. A given scale has the scheme's
       scale type.
    4. A given scale has the input's rank, before any axis for offsets. It has the
       number of groups on the last of `axes` if the scheme is grouped, and
       broadcasts otherwise.

    ```mlir
    %codes, %scale = quant_peft.quantize <int4> %w along [0]
        : (tensor<4x2xf32>) -> (tensor<4x2xi4>, tensor<1x2xf32>)
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input,
                       Optional<QuantPeft_FloatTensor>:$givenScale,
                       QuantPeft_SchemeAttr:$scheme,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$axes);
  let results = (outs QuantPeft_CodeTensor:$codes, QuantPeft_FloatTensor:$scale);
  let assemblyFormat = [{
    $scheme $input (`scale` $givenScale^)? (`along` $axes^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasCanonicalizeMethod = 1;
}

def QuantPeft_DequantizeOp : QuantPeft_Op<"dequantize",
    [InferTypeOpAdaptorWithIsCompatible]> {
  let summary = "Turns codes and scales back into floats";
  let description = [{
    Divides or multiplies each code by its scale, as the scheme says, in the
    wider of the scale's and the result's type. `axes` matter only to a grouped
    scheme. The result may have any float type; `f32` is inferred.

    Rules: those of `quantize` with a given scale, and the codes have the
    scheme's width.

    ```mlir
    %w = quant_peft.dequantize <int4> %codes, %scale
        : (tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<4x2xf32>
    ```
  }];
  let arguments = (ins QuantPeft_CodeTensor:$codes, QuantPeft_FloatTensor:$scale,
                       QuantPeft_SchemeAttr:$scheme,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$axes);
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = [{
    $scheme $codes `,` $scale (`along` $axes^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def QuantPeft_SchemeOrNull : OptionalAttr<QuantPeft_SchemeAttr> {
  let returnType = QuantPeft_SchemeAttr.returnType;
  let convertFromStorage = "$_self";
}

def QuantPeft_SimulateQuantOp : QuantPeft_Op<"simulate_quant",
    [AllTypesMatch<["input", "result"]>]> {
  let summary = "Rounds floats to the values that their codes would have";
  let description = [{
    Fake quantization: `dequantize` of `quantize`, in the input's type. A zero
    comes out positive, and elements that share a scale with a NaN or an
    infinity come out as NaN.

    In place of a scheme the op takes a method of gemma.peft, and then gives the
    bits of its `simulate_quantize`:

    | Method | Scheme | Axes |
    |---|---|---|
    | `none` | none: the result is the input | |
    | `int4`, `int8` | the same, with scales of the input's type | by default all but the last |
    | `sfp8` | `sfp8` | by default all but the last |
    | `q4_0` | `q4_0` | the last |
    | `q4_0_transpose` | `q4_0` | the second last |

    Rules:
    1. Rules 1 and 2 of `quantize`.
    2. There is either a scheme or a method.
    3. `none`, `q4_0` and `q4_0_transpose` take no `axes`.
    4. The axis of `q4_0` and `q4_0_transpose` exists, and holds whole blocks.

    ```mlir
    %fake = quant_peft.simulate_quant <q4_0> %w along [0] : tensor<64x8xf32>
    %same = quant_peft.simulate_quant q4_0_transpose %w : tensor<64x8xf32>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input, QuantPeft_SchemeOrNull:$scheme,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$axes,
                       OptionalAttr<QuantPeft_SimulationMethodAttr>:$method);
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = [{
    custom<SchemeOrMethod>($scheme, $method) $input (`along` $axes^)? attr-dict
    `:` type($input)
  }];
  let builders = [
    OpBuilder<(ins "Value":$input, "SchemeAttr":$scheme, CArg<"ArrayRef<int64_t>", "{}">:$axes),
              "build($_builder, $_state, input.getType(), input, scheme, axes, nullptr);">,
    OpBuilder<(ins "Type":$result, "Value":$input, "SchemeAttr":$scheme,
                   CArg<"ArrayRef<int64_t>", "{}">:$axes),
              "build($_builder, $_state, result, input, scheme, axes, nullptr);">
  ];
  let extraClassDeclaration = [{
    /// The scheme and the axes, whether they are given or follow from the
    /// method. The scheme is null for `none`.
    SchemeAttr resolveScheme();
    SmallVector<int64_t> resolveAxes();
    /// Whether the method refuses a short last block.
    bool needsWholeBlocks() {
      return getMethod() == SimulationMethod::Q4_0 ||
             getMethod() == SimulationMethod::Q4_0Transpose;
    }
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

def QuantPeft_PackQ4_0Op : QuantPeft_Op<"pack_q4_0", [InferTypeOpAdaptor]> {
  let summary = "Lays out codes and scales as ggml's Q4_0 blocks";
  let description = [{
    Takes what `quantize <q4_0>` gives along the last axis. A block is 18 bytes:
    the scale, little-endian, and then codes `j` and `j + 16`, each plus 8, in
    the low and the high half of byte `j`.

    Rules:
    1. The last axis of the codes holds whole blocks of 32.
    2. The scales have the shape of the codes, with one per block.

    ```mlir
    %blocks = quant_peft.pack_q4_0 %codes, %scale
        : (tensor<5x96xi4>, tensor<5x3xf16>) -> tensor<5x3x18xi8>
    ```
  }];
  let arguments = (ins Non0RankedTensorOf<[I<4>]>:$codes, RankedTensorOf<[F16]>:$scale);
  let results = (outs RankedTensorOf<[I8]>:$blocks);
  let assemblyFormat = "$codes `,` $scale attr-dict `:` functional-type(operands, results)";
}

def QuantPeft_UnpackQ4_0Op : QuantPeft_Op<"unpack_q4_0", [InferTypeOpAdaptor]> {
  let summary = "Reads codes and scales from ggml's Q4_0 blocks";
  let description = [{
    The inverse of `pack_q4_0`.

    Rule: the last two axes count the blocks and their 18 bytes.

    ```mlir
    %codes, %scale = quant_peft.unpack_q4_0 %blocks
        : (tensor<5x3x18xi8>) -> (tensor<5x96xi4>, tensor<5x3xf16>)
    ```
  }];
  let arguments = (ins RankedTensorOf<[I8]>:$blocks);
  let results = (outs RankedTensorOf<[I<4>]>:$codes, RankedTensorOf<[F16]>:$scale);
  let assemblyFormat = "$blocks attr-dict `:` functional-type(operands, results)";
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTIZATIONOPS_TD
