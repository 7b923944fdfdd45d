//===- AttentionBase.td - The form of attention ------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONBASE_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONBASE_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"
include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.td"

// Shared by the op, by its gradient, and by what the plan makes of those.
def QuantPeft_Attention {
  dag arguments = (ins QuantPeft_NarrowFloatTensor:$query, QuantPeft_NarrowFloatTensor:$key,
                       QuantPeft_NarrowFloatTensor:$value,
                       Optional<RankedTensorOf<[I1]>>:$mask,
                       Optional<QuantPeft_NarrowFloatTensor>:$bias, F32Attr:$scale,
                       OptionalAttr<F32Attr>:$soft_cap, OptionalAttr<F32Attr>:$hidden_score);
  string operandSyntax = [{
    $query `,` $key `,` $value (`mask` $mask^)? (`bias` $bias^)? `scale` $scale
    oilist(`soft_cap` $soft_cap | `hidden_score` $hidden_score)
  }];
  string typeSyntax = " attr-dict `:` functional-type(operands, results)";
  string syntax = operandSyntax # typeSyntax;
  string gradientSyntax = operandSyntax # "`gave` $mixed `cotangent` $cotangent" # typeSyntax;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_ATTENTIONBASE_TD
