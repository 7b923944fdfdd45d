// Whatever the dialect accepts lowers to IR that stock MLIR accepts.

// RUN: quant-peft-opt %S/../../Dialect/QuantPeft/ops.mlir --convert-quant-peft-to-linalg \
// RUN:   | mlir-opt | FileCheck %s --implicit-check-not=quant_peft

// CHECK-LABEL: @quantize
// CHECK: math.roundeven
// CHECK: arith.trunci {{.*}} to i4

// A true division: a reciprocal would change the last bit.
// CHECK-LABEL: @dequantize
// CHECK: arith.sitofp
// CHECK-NEXT: arith.divf

// CHECK-LABEL: @dense
// CHECK: arith.extf {{.*}} : bf16 to f32
// CHECK: arith.truncf {{.*}} : f32 to f16

// CHECK-LABEL: @embed
// CHECK: tensor.extract %arg0
