//===- TargetOption.td - The option of several passes ------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_TARGETOPTION_TD
#define QUANT_PEFT_TRANSFORMS_TARGETOPTION_TD

include "mlir/Pass/PassBase.td"

def TargetOption : Option<"target", "target", "TargetKind", "TargetKind::Cpu",
                          "Where the model runs", "describeTargets()">;

#endif // QUANT_PEFT_TRANSFORMS_TARGETOPTION_TD
