// RUN: quant-peft-opt %s --canonicalize | FileCheck %s

// CHECK-LABEL: @zero_bias
// CHECK-NEXT: quant_peft.dense %arg0, %arg1 :
// CHECK-NEXT: quant_peft.einsum "i,oi->o" %arg0, %arg1 :
// CHECK-NEXT: quant_peft.int_dense <int4> %arg0, %arg2 scale %arg3 :
// CHECK-NEXT: quant_peft.int_einsum <int4> "i,oi->o" %arg0, %arg2 scale %arg3 :
func.func @zero_bias(%x: tensor<2xf32>, %w: tensor<2x2xf32>, %c: tensor<2x2xi4>, %s: tensor<1x1xf32>)
    -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) {
  %b = arith.constant dense<-0.0> : tensor<2xf32>
  %0 = quant_peft.dense %x, %w bias %b : (tensor<2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %1 = quant_peft.einsum "i,oi->o" %x, %w bias %b : (tensor<2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %2 = quant_peft.int_dense <int4> %x, %c scale %s bias %b : (tensor<2xf32>, tensor<2x2xi4>, tensor<1x1xf32>, tensor<2xf32>) -> tensor<2xf32>
  %3 = quant_peft.int_einsum <int4> "i,oi->o" %x, %c scale %s bias %b : (tensor<2xf32>, tensor<2x2xi4>, tensor<1x1xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %0, %1, %2, %3 : tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>
}

// CHECK-LABEL: @einsum_to_dense
// CHECK: quant_peft.dense %arg0, %arg1 bias %{{.*}} at "A"
// CHECK: quant_peft.int_dense <int4> %arg0, %arg2 scale %arg3 int8_activations bias %{{.*}} at "B"
func.func @einsum_to_dense(%x: tensor<?x4xf32>, %w: tensor<4x2xf32>, %c: tensor<4x2xi4>, %s: tensor<1x2xf32>)
    -> (tensor<?x2xf32>, tensor<?x2xf32>) {
  %b = arith.constant dense<[0.0, 1.0]> : tensor<2xf32>
  %0 = quant_peft.einsum "bi,io->bo" %x, %w bias %b at "A" : (tensor<?x4xf32>, tensor<4x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  %1 = quant_peft.int_einsum <int4> "...i,io->...o" %x, %c scale %s int8_activations bias %b at "B"
      : (tensor<?x4xf32>, tensor<4x2xi4>, tensor<1x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  return %0, %1 : tensor<?x2xf32>, tensor<?x2xf32>
}

// CHECK-LABEL: @given_scale
// CHECK: %[[CODES:.*]], %{{.*}} = quant_peft.quantize
// CHECK: return %[[CODES]], %arg1
func.func @given_scale(%w: tensor<4xf32>, %s: tensor<1xf32>) -> (tensor<4xi4>, tensor<1xf32>) {
  %0:2 = quant_peft.quantize <int4> %w scale %s : (tensor<4xf32>, tensor<1xf32>) -> (tensor<4xi4>, tensor<1xf32>)
  return %0#0, %0#1 : tensor<4xi4>, tensor<1xf32>
}

// CHECK-LABEL: @simulated_zeros
// CHECK-NEXT: %[[ZEROS:.*]] = arith.constant dense<0.0
// CHECK-NEXT: return %[[ZEROS]]
func.func @simulated_zeros() -> tensor<4xf32> {
  %w = arith.constant dense<0.0> : tensor<4xf32>
  %0 = quant_peft.simulate_quant <int4> %w along [0] : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// Simulation makes -0 positive, so that is no identity.
// CHECK-LABEL: @simulated_negative_zeros
// CHECK: quant_peft.simulate_quant
func.func @simulated_negative_zeros() -> tensor<4xf32> {
  %w = arith.constant dense<-0.0> : tensor<4xf32>
  %0 = quant_peft.simulate_quant <int4> %w along [0] : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// Folding any of these would erase rounding.
// CHECK-LABEL: @rounding_stays
// CHECK-NEXT: quant_peft.quantize
// CHECK-NEXT: quant_peft.dequantize
// CHECK-COUNT-2: quant_peft.simulate_quant
func.func @rounding_stays(%w: tensor<4xf32>) -> tensor<4xf32> {
  %c, %s = quant_peft.quantize <int4> %w along [0] : (tensor<4xf32>) -> (tensor<4xi4>, tensor<1xf32>)
  %0 = quant_peft.dequantize <int4> %c, %s : (tensor<4xi4>, tensor<1xf32>) -> tensor<4xf32>
  %1 = quant_peft.simulate_quant <int4> %0 along [0] : tensor<4xf32>
  %2 = quant_peft.simulate_quant <int4> %1 along [0] : tensor<4xf32>
  return %2 : tensor<4xf32>
}
