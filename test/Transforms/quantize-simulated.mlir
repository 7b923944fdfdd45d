// RUN: quant-peft-opt %s --quant-peft-raise --quant-peft-quantize=scheme=int4 --verify-diagnostics \
// RUN:   | FileCheck %s --implicit-check-not=simulate_quant

// CHECK-LABEL: @raised
// CHECK: %[[CODES:.*]], %[[SCALE:.*]] = quant_peft.quantize <int4> %{{.*}} along [0]
// CHECK: quant_peft.int_dense <int4> %arg0, %[[CODES]] scale %[[SCALE]]
func.func @raised(%x: tensor<3x64xf32>) -> tensor<3x32xf32> {
  %w = quant_peft.weight "w" : tensor<64x32xf32>
  %fake = quant_peft.simulate_quant int4 %w : tensor<64x32xf32>
  %zeros = arith.constant dense<0.0> : tensor<3x32xf32>
  %y = linalg.matmul ins(%x, %fake : tensor<3x64xf32>, tensor<64x32xf32>) outs(%zeros : tensor<3x32xf32>) -> tensor<3x32xf32>
  return %y : tensor<3x32xf32>
}

// Blocks that run across the contraction fit no integer layer.
// CHECK-LABEL: @other_axis
// CHECK: quant_peft.quantize <q4_0> %arg1 along [1]
// CHECK: quant_peft.dequantize <q4_0>
// CHECK: quant_peft.dense
func.func @other_axis(%x: tensor<64xf32>, %w: tensor<64x32xf32>) -> tensor<32xf32> {
  %fake = quant_peft.simulate_quant q4_0 %w : tensor<64x32xf32>
  // expected-warning @+1 {{this layer keeps the scheme 'q4_0' that it simulates, in place of 'int4'}}
  %y = quant_peft.dense %x, %fake : (tensor<64xf32>, tensor<64x32xf32>) -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// CHECK-LABEL: @no_codes
// CHECK: simulate_quant sfp8
// CHECK: quant_peft.float_reason = "its simulated scheme has no integer codes"
func.func @no_codes(%x: tensor<64xf32>, %w: tensor<64x32xf32>) -> tensor<32xf32> {
  %fake = quant_peft.simulate_quant sfp8 %w : tensor<64x32xf32>
  %y = quant_peft.dense %x, %fake : (tensor<64xf32>, tensor<64x32xf32>) -> tensor<32xf32>
  return %y : tensor<32xf32>
}
