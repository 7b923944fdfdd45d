// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=int4 | FileCheck %s --implicit-check-not=quant_peft.quantize

// Rounding to bf16 first would round twice.
// CHECK-LABEL: @from_stored_values
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: quant_peft.quantize <int4> %[[W]]
// CHECK-NEXT: quant_peft.int_dense {{.*}} -> tensor<2xbf16>
func.func @from_stored_values(%x: tensor<4xbf16>) -> tensor<2xbf16> {
  %w = quant_peft.weight "narrowed" : tensor<4x2xf32>
  %empty = tensor.empty() : tensor<4x2xbf16>
  %narrow = linalg.copy ins(%w : tensor<4x2xf32>) outs(%empty : tensor<4x2xbf16>) -> tensor<4x2xbf16>
  %y = quant_peft.dense %x, %narrow : (tensor<4xbf16>, tensor<4x2xbf16>) -> tensor<2xbf16>
  return %y : tensor<2xbf16>
}

// CHECK-LABEL: @contracted_both_ways
// CHECK: %[[CODES:.*]], %[[SCALE:.*]] = quant_peft.quantize <int4> %{{.*}} along [0]
// CHECK: %[[H:.*]] = quant_peft.int_dense <int4> %arg0, %[[CODES]] scale %[[SCALE]]
// CHECK: %[[W:.*]] = quant_peft.dequantize <int4> %[[CODES]], %[[SCALE]]
// CHECK: quant_peft.einsum "o,io->i" %[[H]], %[[W]]
func.func @contracted_both_ways(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = quant_peft.weight "autoencoder" : tensor<4x2xf32>
  %h = quant_peft.dense %x, %w : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  %y = quant_peft.einsum "o,io->i" %h, %w : (tensor<2xf32>, tensor<4x2xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @left_in_float
// CHECK: quant_peft.dense {{.*}} {quant_peft.float_reason = "its kernel is not a stored weight"}
// CHECK: quant_peft.einsum {{.*}} {quant_peft.float_reason = "its kernel contracts nothing"}
func.func @left_in_float(%x: tensor<4xf32>, %kernel: tensor<4x2xf32>) -> tensor<2x3xf32> {
  %w = quant_peft.weight "outer" : tensor<3xf32>
  %h = quant_peft.dense %x, %kernel : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  %y = quant_peft.einsum "a,b->ab" %h, %w : (tensor<2xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}
