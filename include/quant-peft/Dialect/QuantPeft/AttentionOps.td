//===- AttentionOps.td - Attention -------------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD

include "quant-peft/Dialect/QuantPeft/AttentionBase.td"

def QuantPeft_AttentionOp : QuantPeft_Op<"attention", [AttrSizedOperandSegments]> {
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

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONOPS_TD
