//===- AttentionOps.td - Attention -------------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD

include "quant-peft/Dialect/QuantPeft/AttentionBase.td"

def QuantPeft_AttentionOp : QuantPeft_Op<"attention",
    [AttrSizedOperandSegments, QuantPeft_AttentionOpInterface]> {
  let summary = "Mixes values by the softmax of the scores of their keys";
  let description = [{
    | Tensor | Axes |
    |---|---|
    | `query` | batches, rows, depth |
    | `key` | batches, keys, depth |
    | `value` | batches, keys, features |
    | `mask`, `bias` | batches, rows, keys |
    | result | batches, rows, features |

    There may be any number of batch axes and of row axes. Grouped queries have
    the head of the keys as a batch axis, and the head within it as a row axis.

    A score is `s = scale * query · key`, then `soft_cap * tanh(s / soft_cap)`,
    then plus `bias`. That sum is rounded to the type of `bias`, so a large bias
    swallows the score as it does in a 16-bit model. Where `mask` is false the
    score is `hidden_score`, by default minus infinity. Causal and sliding-window
    attention differ only in the mask.

    All else is computed in `f32`, in no set order. Values may be summed before
    they are divided by the sum of the shares, and so overflow if they are beyond
    about 1e30.

    A value whose share is zero because it is hidden need not be read, so a NaN
    in it may or may not reach the result.

    Rules:
    1. The axes are those of the table, and agree in their extents.
    2. The depth and the features are static.
    3. `scale` is finite, and `soft_cap` finite and not zero.
    4. `hidden_score` needs a mask, and is finite or minus infinity.

    ```mlir
    %y = quant_peft.attention %q, %k, %v mask %m scale 0.125
        : (tensor<8x4x1x64xbf16>, tensor<8x2048x64xbf16>, tensor<8x2048x64xbf16>,
           tensor<8x4x1x2048xi1>) -> tensor<8x4x1x64xbf16>
    ```
  }];
  let arguments = QuantPeft_Attention.arguments;
  let results = (outs QuantPeft_NarrowFloatTensor:$result);
  let assemblyFormat = QuantPeft_Attention.syntax;
  let hasVerifier = 1;
}

def QuantPeft_AttentionGradientOp : QuantPeft_Op<"attention_gradient",
    [AttrSizedOperandSegments, QuantPeft_AttentionOpInterface]> {
  let summary = "The gradients of an attention's query, key and value";
  let description = [{
    `mixed` is the result of the `attention` with the same operands, and
    `cotangent` is the gradient of that result. The scores are computed again, so
    the tuned kernels need no memory for them.

    A row whose scores are all minus infinity adds nothing to any gradient.

    Rules: those of `attention`, and

    5. `cotangent` has the shape of `mixed`, and each result that of its operand.

    ```mlir
    %dq, %dk, %dv = quant_peft.attention_gradient %q, %k, %v mask %m scale 0.125
        gave %y cotangent %dy
        : (tensor<4x64xf32>, tensor<9x64xf32>, tensor<9x32xf32>, tensor<4x9xi1>,
           tensor<4x32xf32>, tensor<4x32xf32>)
        -> (tensor<4x64xf32>, tensor<9x64xf32>, tensor<9x32xf32>)
    ```
  }];
  let arguments = !con(QuantPeft_Attention.arguments,
                       (ins QuantPeft_NarrowFloatTensor:$mixed,
                            QuantPeft_NarrowFloatTensor:$cotangent));
  let results = (outs RankedTensorOf<[F32]>:$query_gradient, RankedTensorOf<[F32]>:$key_gradient,
                      RankedTensorOf<[F32]>:$value_gradient);
  let assemblyFormat = QuantPeft_Attention.gradientSyntax;
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD
