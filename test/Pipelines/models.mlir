// The pretty and the generic form of a model import alike.
// RUN: quant-peft-opt %models/gpt2_tiny/model.mlir --quant-peft-import-pipeline -o %t.pretty
// RUN: quant-peft-opt %models/gpt2_tiny/model.generic.mlir --quant-peft-import-pipeline -o %t.generic
// RUN: diff %t.pretty %t.generic

// No layer of a language model is left in float.
// RUN: quant-peft-opt %models/llama_tiny/model.mlir \
// RUN:   --quant-peft-import-pipeline=weights=%models/llama_tiny/weights.safetensors \
// RUN:   --quant-peft-raise-pipeline --quant-peft-rewrite-pipeline=scheme=int4 \
// RUN:   | FileCheck %s --implicit-check-not=float_reason
// CHECK: quant_peft.embed
// CHECK: quant_peft.int_{{dense|einsum}} <int4>
