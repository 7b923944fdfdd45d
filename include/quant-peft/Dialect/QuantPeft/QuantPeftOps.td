//===- QuantPeftOps.td - All op families -------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTOPS_TD

include "quant-peft/Dialect/QuantPeft/AffineOps.td"
include "quant-peft/Dialect/QuantPeft/AttentionOps.td"
include "quant-peft/Dialect/QuantPeft/ExpertOps.td"
include "quant-peft/Dialect/QuantPeft/KeyOps.td"
include "quant-peft/Dialect/QuantPeft/LayerOps.td"
include "quant-peft/Dialect/QuantPeft/PruningOps.td"
include "quant-peft/Dialect/QuantPeft/QuantizationOps.td"
include "quant-peft/Dialect/QuantPeft/RecurrenceOps.td"
include "quant-peft/Dialect/QuantPeft/SamplerOps.td"
include "quant-peft/Dialect/QuantPeft/ScatterOps.td"
include "quant-peft/Dialect/QuantPeft/SortingOps.td"
include "quant-peft/Dialect/QuantPeft/TrainingOps.td"

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_QUANTPEFTOPS_TD
