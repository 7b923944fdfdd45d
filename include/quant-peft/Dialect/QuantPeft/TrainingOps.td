//===- TrainingOps.td - Training ---------------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_TRAININGOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_TRAININGOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_ScheduleOp : QuantPeft_Op<"schedule", [AllShapesMatch<["step", "result"]>]> {
  let summary = "The share of the peak learning rate at each step";
  let description = [{
    Steps count from 0. The share rises as `t / warmup`, and then stays 1, or falls
    along half a cosine to 0 at step `steps`, as in transformers.

    With `restart` it is also multiplied by ReLoRA's jagged factor. With
    `q = t mod restart`, that rises as `q / restart_warmup`, falls over the last
    `restart_anneal` steps of a period, and is mapped from `[0, 1]` to
    `[restart_floor, 1]`. The first period has no rise of its own.

    Rules:
    1. No count is negative, and `restart_floor` lies in `[0, 1]`.

    ```mlir
    %share = quant_peft.schedule %step {warmup = 10, steps = 1000, restart = 200}
        : tensor<i32> -> tensor<f64>
    ```
  }];
  defvar count = ConfinedAttr<I64Attr, [IntNonNegative]>;
  let arguments = (ins RankedTensorOf<[I32, I64]>:$step,
                       DefaultValuedAttr<count, "0">:$warmup,
                       DefaultValuedAttr<count, "0">:$steps,
                       DefaultValuedAttr<count, "0">:$restart,
                       DefaultValuedAttr<count, "10">:$restart_warmup,
                       DefaultValuedAttr<count, "1">:$restart_anneal,
                       DefaultValuedAttr<F64Attr, "0.001">:$restart_floor);
  let results = (outs RankedTensorOf<[F64]>:$result);
  let assemblyFormat = "$step attr-dict `:` type($step) `->` type($result)";
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_TRAININGOPS_TD
