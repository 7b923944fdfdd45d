//===- ExpertOps.td - Layers with a stack of kernels ----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_EXPERTOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_EXPERTOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"
include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.td"

class QuantPeft_StackOp<string mnemonic, OpInterface interface, string syntax>
    : QuantPeft_Op<mnemonic, [interface]> {
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = syntax # [{
    (`transposed` $transposed^)? (`at` $path^)? attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    Contraction getContraction();
    TypedValue<RankedTensorType> getBias() { return {}; }
  }];
  let hasVerifier = 1;
}

def QuantPeft_ExpertsOp : QuantPeft_StackOp<"experts", QuantPeft_LayerOpInterface,
    "$input `,` $kernel `[` $experts `]`"> {
  let summary = "A dense layer whose kernel each row picks from a stack";
  let description = [{
    The kernel is `[expert, input, output]`, or if it is `transposed`,
    `[expert, output, input]`. The result has a row for each of `experts`: the
    product of that row's input and that expert's matrix. Only those matrices are
    read, and a number out of range is a run-time error.

    The input may lack the last axes of `experts`. Several experts then share a
    row, as those do that a router chooses for one token. Sums are as in `einsum`.

    Rules:

    1. The kernel has three static axes, none of them empty.
    2. The input has the first axes of `experts`, and then the kernel's inputs.
    3. The result has all axes of `experts`, and then the kernel's outputs.

    ```mlir
    %y = quant_peft.experts %x, %w[%chosen]
        : (tensor<5x64xf32>, tensor<8x64x32xf32>, tensor<5x2xi32>) -> tensor<5x2x32xf32>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input, QuantPeft_FloatTensor:$kernel,
                       QuantPeft_IdTensor:$experts, UnitAttr:$transposed,
                       OptionalAttr<StrAttr>:$path);
}

def QuantPeft_IntExpertsOp : QuantPeft_StackOp<"int_experts", QuantPeft_IntLayerOpInterface, [{
      $scheme $input `,` $kernel `[` $experts `]` `scale` $scale
      (`int8_activations` $int8_activations^)?
    }]> {
  let summary = "`experts` with a quantized kernel";
  let description = [{
    Codes, scales and `int8_activations` are as for an `int_einsum` whose batch
    axis is the experts.

    ```mlir
    %y = quant_peft.int_experts <q4_0> %x, %codes[%chosen] scale %scale
        : (tensor<5x64xf32>, tensor<8x64x32xi4>, tensor<8x2x32xf16>, tensor<5x2xi32>)
        -> tensor<5x2x32xf32>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input, QuantPeft_CodeTensor:$kernel,
                       QuantPeft_FloatTensor:$scale, QuantPeft_IdTensor:$experts,
                       UnitAttr:$transposed, OptionalAttr<StrAttr>:$path,
                       QuantPeft_SchemeAttr:$scheme, UnitAttr:$int8_activations);
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_EXPERTOPS_TD
