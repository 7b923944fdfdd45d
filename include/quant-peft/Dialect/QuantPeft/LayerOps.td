//===- LayerOps.td - Weights and layers --------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_LAYEROPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_LAYEROPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"
include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.td"

def QuantPeft_WeightOp : QuantPeft_Op<"weight"> {
  let summary = "A named constant whose data stays in the weights file";
  let description = [{
    ```mlir
    %w = quant_peft.weight "params/Dense_0/kernel" : tensor<4x2xf32>
    ```
  }];
  let arguments = (ins StrAttr:$name);
  let results = (outs AnyStaticShapeTensor:$result);
  let assemblyFormat = "$name attr-dict `:` type($result)";
}

class QuantPeft_LayerOp<string mnemonic, OpInterface interface, string syntax>
    : QuantPeft_Op<mnemonic, [interface, InferTypeOpAdaptorWithIsCompatible]> {
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = syntax # [{
    (`bias` $bias^)? (`at` $path^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = "Contraction getContraction();";
  let hasFolder = 1;

  dag floatOperands = (ins QuantPeft_FloatTensor:$input,
                           QuantPeft_FloatTensor:$kernel,
                           Optional<QuantPeft_FloatTensor>:$bias,
                           OptionalAttr<StrAttr>:$path);
  dag intOperands = (ins QuantPeft_FloatTensor:$input,
                         QuantPeft_CodeTensor:$kernel,
                         QuantPeft_FloatTensor:$scale,
                         Optional<QuantPeft_FloatTensor>:$bias,
                         OptionalAttr<StrAttr>:$path,
                         QuantPeft_SchemeAttr:$scheme,
                         UnitAttr:$int8_activations);
}

def QuantPeft_DenseOp : QuantPeft_LayerOp<"dense", QuantPeft_LayerOpInterface,
    "$input `,` $kernel"> {
  let summary = "`input · kernel + bias` over the input's last axis";
  let description = [{
    The `einsum` whose equation is `...i,io->...o`. `path` is the layer's place
    in the model, which selection rules match.

    ```mlir
    %y = quant_peft.dense %x, %w bias %b at "MLP/Dense_0"
        : (tensor<1x4xf32>, tensor<4x2xf32>, tensor<2xf32>) -> tensor<1x2xf32>
    ```
  }];
  let arguments = floatOperands;
}

def QuantPeft_EinsumOp : QuantPeft_LayerOp<"einsum", QuantPeft_LayerOpInterface,
    "$equation $input `,` $kernel"> {
  let summary = "A general contraction with a kernel, plus a bias";
  let description = [{
    Products and the bias are summed in `f32`, or in `f64` if an operand or the
    result has that type, in no set order. The result may have any float type;
    the input's is inferred.

    Rules:
    1. The equation is `input,kernel->output` in letters. `...` may stand for
       axes of the input, and then occurs in the output too.
    2. Each term has one distinct label per axis.
    3. Each label occurs in at least two of the three terms, or in the kernel alone.
       Such an axis is summed, and counts as contracted.
    4. Axes with the same label have the same extent.
    5. The bias has the output axes that occur in the kernel, in output order.

    ```mlir
    %y = quant_peft.einsum "bi,imn->bmn" %x, %w
        : (tensor<1x4xf32>, tensor<4x2x3xf32>) -> tensor<1x2x3xf32>
    ```
  }];
  let arguments = !con(floatOperands, (ins StrAttr:$equation));
  let hasCanonicalizeMethod = 1;
}

def QuantPeft_IntDenseOp : QuantPeft_LayerOp<"int_dense",
    QuantPeft_IntLayerOpInterface, [{
      $scheme $input `,` $kernel `scale` $scale
      (`int8_activations` $int8_activations^)?
    }]> {
  let summary = "`dense` with a quantized kernel";
  let description = [{
    The `int_einsum` whose equation is `...i,io->...o`.

    ```mlir
    %y = quant_peft.int_dense <int4> %x, %codes scale %scale
        : (tensor<1x4xf32>, tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<1x2xf32>
    ```
  }];
  let arguments = intOperands;
}

def QuantPeft_IntEinsumOp : QuantPeft_LayerOp<"int_einsum",
    QuantPeft_IntLayerOpInterface, [{
      $scheme $equation $input `,` $kernel `scale` $scale
      (`int8_activations` $int8_activations^)?
    }]> {
  let summary = "`einsum` with a quantized kernel";
  let description = [{
    The `einsum` of the input with the kernel dequantized to `f32`. Groups run
    along the kernel's contracted axes.

    With `int8_activations` the input is first rounded as in ggml's Q8_0, but
    with an `f32` step: each 32 values along the contraction become the nearest
    multiples of `max|x| / 127`.

    Rules: those of `einsum` and of `dequantize`, and
    6. `int8_activations` needs a static, non-empty contraction, and groups, if
       any, that are multiples of 32, or of 16 under block scales. The levels
       must be integers, which those of `nf4` are not.

    ```mlir
    %y = quant_peft.int_einsum <int4> "bi,imn->bmn" %x, %codes scale %scale
        : (tensor<1x4xf32>, tensor<4x2x3xi4>, tensor<1x1x3xf32>)
        -> tensor<1x2x3xf32>
    ```
  }];
  let arguments = !con(intOperands, (ins StrAttr:$equation));
  let hasCanonicalizeMethod = 1;
}

def QuantPeft_EmbedOp : QuantPeft_Op<"embed", [InferTypeOpAdaptor]> {
  let summary = "Looks up rows of a table";
  let description = [{
    The result has the axes of `ids`, then the table's after its first. An id
    out of range reads the nearest row, as StableHLO's gather does. The lookup
    in a quantized table is an `embed` of a `dequantize`; compiled, it restores
    only the rows that it reads.

    Rules:
    1. The table has at least two axes and at least one row.

    ```mlir
    %rows = quant_peft.embed %table[%ids]
        : (tensor<128x64xf32>, tensor<2x8xi32>) -> tensor<2x8x64xf32>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$table, QuantPeft_IdTensor:$ids,
                       OptionalAttr<StrAttr>:$path);
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = [{
    $table `[` $ids `]` (`at` $path^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_LAYEROPS_TD
