//===- RecurrenceOps.td - Recurrent layers --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_RECURRENCEOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_RECURRENCEOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_RecurrenceOp : QuantPeft_Op<"recurrence"> {
  let summary = "A gated linear recurrence, as in DeltaNet and Mamba";
  let description = [{
    | Tensor | Axes |
    |---|---|
    | `query`, `key` | sequence, token, head, depth |
    | `value`, `mixed` | sequence, token, head, feature |
    | `log_decay` | sequence, token, head, depth or 1, feature or 1 |
    | `erasure` | sequence, token, head |
    | `state`, `last` | sequence, head, depth, feature |

    Each head has a matrix `S`, which starts as `state` and ends as `last`. For
    each token in turn:

        S = exp(log_decay) * S
        S = S + outer(key, value - erasure * (key · S))
        mixed = query · S

    Without `erasure` this is Mamba's selective scan. DeltaNet has its β there,
    and also multiplies its values by β. A `log_decay` of minus infinity starts a
    new record.

    Rules:

    1. The operands have the axes above, and only the sequences and tokens may be
       dynamic. The depth and the features are not empty.

    ```mlir
    %mixed, %last = quant_peft.recurrence %q, %k, %v log_decay %g erasure %beta from %state
        : (tensor<1x9x2x8xf32>, tensor<1x9x2x8xf32>, tensor<1x9x2x4xf32>, tensor<1x9x2x1x1xf32>,
           tensor<1x2x8x4xf32>, tensor<1x9x2xf32>) -> (tensor<1x9x2x4xf32>, tensor<1x2x8x4xf32>)
    ```
  }];
  let arguments = (ins 4DTensorOf<[F32]>:$query, 4DTensorOf<[F32]>:$key, 4DTensorOf<[F32]>:$value,
                       TensorRankOf<[F32], [5]>:$log_decay, 4DTensorOf<[F32]>:$state,
                       Optional<3DTensorOf<[F32]>>:$erasure);
  let results = (outs 4DTensorOf<[F32]>:$mixed, 4DTensorOf<[F32]>:$last);
  let assemblyFormat = [{
    $query `,` $key `,` $value `log_decay` $log_decay (`erasure` $erasure^)? `from` $state
    attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_RECURRENCEOPS_TD
