// RUN: quant-peft-opt %s | quant-peft-opt | FileCheck %s
// RUN: quant-peft-opt %s --mlir-print-op-generic | quant-peft-opt | FileCheck %s

// CHECK-LABEL: @weight
func.func @weight() {
  // CHECK: quant_peft.weight "params/Dense_0/kernel" : tensor<4x2xf32>
  %0 = quant_peft.weight "params/Dense_0/kernel" : tensor<4x2xf32>
  return
}

// CHECK-LABEL: @quantize
func.func @quantize(%w: tensor<4x2xf32>, %rows: tensor<?x3x20xbf16>, %s: tensor<1x1xf32>) {
  // CHECK: quantize <int4> %arg0 along [0] : (tensor<4x2xf32>) -> (tensor<4x2xi4>, tensor<1x2xf32>)
  %0:2 = quant_peft.quantize <int4> %w along [0] : (tensor<4x2xf32>) -> (tensor<4x2xi4>, tensor<1x2xf32>)
  // CHECK: quantize <int8> %arg0 scale %arg2 : {{.*}} -> (tensor<4x2xi8>, tensor<1x1xf32>)
  %1:2 = quant_peft.quantize <int8> %w scale %s : (tensor<4x2xf32>, tensor<1x1xf32>) -> (tensor<4x2xi8>, tensor<1x1xf32>)
  // CHECK: quantize <q4_0> %arg1 along [1, 2] : {{.*}} -> (tensor<?x3x20xi4>, tensor<?x1x2xf16>)
  %2:2 = quant_peft.quantize <q4_0> %rows along [1, 2] : (tensor<?x3x20xbf16>) -> (tensor<?x3x20xi4>, tensor<?x1x2xf16>)
  return
}

// CHECK-LABEL: @dequantize
func.func @dequantize(%c: tensor<4x2xi4>, %s: tensor<1x2xf32>, %rows: tensor<?x5xi8>, %groups: tensor<?x3xf32>) {
  // CHECK: dequantize <int4> %arg0, %arg1 : (tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<4x2xf16>
  %0 = quant_peft.dequantize <int4> %c, %s : (tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<4x2xf16>
  // CHECK: dequantize <int8:group=2> %arg2, %arg3 along [1] : {{.*}} -> tensor<?x5xf32>
  %1 = quant_peft.dequantize <int8:group=2> %rows, %groups along [1] : (tensor<?x5xi8>, tensor<?x3xf32>) -> tensor<?x5xf32>
  return
}

// CHECK-LABEL: @simulate_quant
func.func @simulate_quant(%w: tensor<64x8xf32>, %any: tensor<?x?xf16>) {
  // CHECK: simulate_quant <q4_0> %arg0 along [0] : tensor<64x8xf32>
  %0 = quant_peft.simulate_quant <q4_0> %w along [0] : tensor<64x8xf32>
  // CHECK: simulate_quant <int8> %arg1 along [1] : tensor<?x?xf16>
  %1 = quant_peft.simulate_quant <int8> %any along [1] : tensor<?x?xf16>
  // CHECK: simulate_quant <int4> %arg0 : tensor<64x8xf32>
  %2 = quant_peft.simulate_quant <int4> %w : tensor<64x8xf32>
  return
}

// CHECK-LABEL: @dense
func.func @dense(%x: tensor<4xf32>, %rows: tensor<?x?x4xbf16>, %w: tensor<4x2xf32>, %b: tensor<2xf32>) {
  // CHECK: dense %arg0, %arg2 : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  %0 = quant_peft.dense %x, %w : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  // CHECK: dense %arg1, %arg2 bias %arg3 at "MLP/Dense_0" : {{.*}} -> tensor<?x?x2xf16>
  %1 = quant_peft.dense %rows, %w bias %b at "MLP/Dense_0" : (tensor<?x?x4xbf16>, tensor<4x2xf32>, tensor<2xf32>) -> tensor<?x?x2xf16>
  return
}

// CHECK-LABEL: @einsum
func.func @einsum(%x: tensor<1x4xf32>, %rows: tensor<?x5x4xf32>, %w: tensor<4x2x3xf32>, %b: tensor<3x2xf32>) {
  // CHECK: einsum "bi,imn->bmn" %arg0, %arg2 : {{.*}} -> tensor<1x2x3xf32>
  %0 = quant_peft.einsum "bi,imn->bmn" %x, %w : (tensor<1x4xf32>, tensor<4x2x3xf32>) -> tensor<1x2x3xf32>
  // CHECK: einsum "...i, imn -> n...m" %arg1, %arg2 bias %arg3 at "E" : {{.*}} -> tensor<3x?x5x2xf32>
  %1 = quant_peft.einsum "...i, imn -> n...m" %rows, %w bias %b at "E" : (tensor<?x5x4xf32>, tensor<4x2x3xf32>, tensor<3x2xf32>) -> tensor<3x?x5x2xf32>
  return
}

// CHECK-LABEL: @int_dense
func.func @int_dense(%x: tensor<1x4xf32>, %rows: tensor<?x4xf32>, %c: tensor<4x2xi4>, %s: tensor<1x2xf32>, %b: tensor<2xf32>) {
  // CHECK: int_dense <int4> %arg0, %arg2 scale %arg3 : {{.*}} -> tensor<1x2xf32>
  %0 = quant_peft.int_dense <int4> %x, %c scale %s : (tensor<1x4xf32>, tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<1x2xf32>
  // CHECK: int_dense <int4> %arg1, %arg2 scale %arg3 int8_activations bias %arg4 at "D" : {{.*}} -> tensor<?x2xf32>
  %1 = quant_peft.int_dense <int4> %rows, %c scale %s int8_activations bias %b at "D" : (tensor<?x4xf32>, tensor<4x2xi4>, tensor<1x2xf32>, tensor<2xf32>) -> tensor<?x2xf32>
  return
}

// CHECK-LABEL: @int_einsum
func.func @int_einsum(%x: tensor<1x4xf32>, %rows: tensor<?x4x2xf32>, %c: tensor<4x2x3xi8>, %s: tensor<1x1x3xf32>, %b: tensor<3xf32>) {
  // CHECK: int_einsum <int8> "bi,imn->bmn" %arg0, %arg2 scale %arg3 : {{.*}} -> tensor<1x2x3xf32>
  %0 = quant_peft.int_einsum <int8> "bi,imn->bmn" %x, %c scale %s : (tensor<1x4xf32>, tensor<4x2x3xi8>, tensor<1x1x3xf32>) -> tensor<1x2x3xf32>
  // CHECK: int_einsum <int8:group=32> "bim,imn->bn" %arg1, %arg2 scale %arg3 int8_activations bias %arg4 at "E" : {{.*}} -> tensor<?x3xf32>
  %1 = quant_peft.int_einsum <int8:group=32> "bim,imn->bn" %rows, %c scale %s int8_activations bias %b at "E" : (tensor<?x4x2xf32>, tensor<4x2x3xi8>, tensor<1x1x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
  return
}

// CHECK-LABEL: @embed
func.func @embed(%table: tensor<128x64xf32>, %id: tensor<index>, %ids: tensor<?x8xi32>) {
  // CHECK: embed %arg0[%arg1] : {{.*}} -> tensor<64xf32>
  %0 = quant_peft.embed %table[%id] : (tensor<128x64xf32>, tensor<index>) -> tensor<64xf32>
  // CHECK: embed %arg0[%arg2] at "Embed_0" : {{.*}} -> tensor<?x8x64xf32>
  %1 = quant_peft.embed %table[%ids] at "Embed_0" : (tensor<128x64xf32>, tensor<?x8xi32>) -> tensor<?x8x64xf32>
  return
}
