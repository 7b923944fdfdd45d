//===- AffineOps.td - Affine quantization ------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_AFFINEOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_AFFINEOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

class QuantPeft_AffineOp<string mnemonic, Type from, Type to>
    : QuantPeft_Op<mnemonic, [AllShapesMatch<["input", "result"]>]> {
  let arguments = (ins from:$input, QuantPeft_Coefficient:$scale, QuantPeft_Coefficient:$offset,
                       OptionalAttr<SI64Attr>:$axis,
                       OptionalAttr<TypeAttrOf<QuantPeft_NarrowFloat>>:$compute_type);
  let results = (outs to:$result);
  let assemblyFormat = [{
    $input `scale` $scale `offset` $offset (`axis` $axis^)? (`in` $compute_type^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def QuantPeft_AffineQuantizeOp
    : QuantPeft_AffineOp<"affine_quantize", QuantPeft_NarrowFloatTensor, RankedTensorOf<[I8]>> {
  let summary = "Turns floats into `round(x * scale + offset)`, as Ascend does";
  let description = [{
    The operands are converted to the compute type, which is the input's unless
    stated, and the product and the sum are each rounded to it. Ties go to even,
    codes saturate, and NaN gives 0. The offset is added before rounding, so
    this is not ONNX's QuantizeLinear.

    Rules:
    1. The result has the input's shape.
    2. `axis` lies in `[-rank, rank)`.
    3. The scale and the offset each are a scalar or a tensor of rank 0, or have
       one value per index of `axis`.

    ```mlir
    %q = quant_peft.affine_quantize %x scale %s offset %o
        : (tensor<?x8xf16>, f32, f32) -> tensor<?x8xi8>
    %r = quant_peft.affine_quantize %x scale %scales offset %o axis 1 in f32
        : (tensor<?x8xf16>, tensor<8xf32>, f32) -> tensor<?x8xi8>
    ```
  }];
}

def QuantPeft_AffineDequantizeOp
    : QuantPeft_AffineOp<"affine_dequantize", RankedTensorOf<[I8]>, QuantPeft_NarrowFloatTensor> {
  let summary = "Turns codes back into `(q - offset) / scale`";
  let description = [{
    The inverse of `affine_quantize`, with its rules. The compute type is the
    result's unless stated.

    ```mlir
    %x = quant_peft.affine_dequantize %q scale %s offset %o
        : (tensor<?x8xi8>, f32, f32) -> tensor<?x8xf16>
    ```
  }];
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_AFFINEOPS_TD
