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
    be short. The op finds each scale from the largest magnitude, unless it is
    given `scale`, which it then returns as its second result.

    Codes saturate, and NaN gives 0. Under `int4` and `int8`, elements that are
    all zero or subnormal get the scale 1.

    Rules:
    1. `axes` ascend and lie within the input's rank.
    2. No axis in `axes` is empty. Under a grouped scheme there is at least one,
       and each is static.
    3. A given scale has the scheme's scale type.
    4. A given scale has the input's rank. It has the number of groups on the
       last of `axes` if the scheme is grouped, and broadcasts otherwise.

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

def QuantPeft_SimulateQuantOp : QuantPeft_Op<"simulate_quant",
    [AllTypesMatch<["input", "result"]>]> {
  let summary = "Rounds floats to the values that their codes would have";
  let description = [{
    Fake quantization: `dequantize` of `quantize`, in the input's type. A zero
    comes out positive, and elements that share a scale with a NaN or an
    infinity come out as NaN.

    Rules: 1 and 2 of `quantize`.

    ```mlir
    %fake = quant_peft.simulate_quant <q4_0> %w along [0] : tensor<64x8xf32>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input, QuantPeft_SchemeAttr:$scheme,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$axes);
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = [{
    $scheme $input (`along` $axes^)? attr-dict `:` type($input)
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTIZATIONOPS_TD
