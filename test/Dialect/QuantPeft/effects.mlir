// RUN: quant-peft-opt %s --canonicalize --cse | FileCheck %s

!key = tensor<!quant_peft.key<pallas>>

// Draws are neither merged nor dropped, since each advances the stream.
// CHECK-LABEL: @stateful
// CHECK-NEXT: set_seed
// CHECK-COUNT-3: stateful_bits
// CHECK-NEXT: set_seed
// CHECK-NEXT: stateful_bits
func.func @stateful(%key: !key) -> (tensor<4xi32>, tensor<4xi32>, tensor<4xi32>) {
  quant_peft.set_seed %key : !key
  %unused = quant_peft.stateful_bits : tensor<4xi32>
  %0 = quant_peft.stateful_bits : tensor<4xi32>
  %1 = quant_peft.stateful_bits : tensor<4xi32>
  quant_peft.set_seed %key : !key
  %2 = quant_peft.stateful_bits : tensor<4xi32>
  return %0, %1, %2 : tensor<4xi32>, tensor<4xi32>, tensor<4xi32>
}

// CHECK-LABEL: @keyed
// CHECK-NEXT: %[[BITS:.*]] = quant_peft.bits %arg0
// CHECK-NEXT: return %[[BITS]], %[[BITS]]
func.func @keyed(%key: !key) -> (tensor<4xi32>, tensor<4xi32>) {
  %words = quant_peft.key_data %key : !key -> tensor<1x2xi32>
  %same = quant_peft.wrap_key %words : tensor<1x2xi32> -> !key
  %0 = quant_peft.bits %key : !key -> tensor<4xi32>
  %1 = quant_peft.bits %same : !key -> tensor<4xi32>
  return %0, %1 : tensor<4xi32>, tensor<4xi32>
}

// CHECK-LABEL: @identities
// CHECK-NEXT: return %arg0, %arg3
func.func @identities(%x: tensor<4xf32>, %key: !key, %none: tensor<0x2xi32>, %words: tensor<1x2xi32>) -> (tensor<4xf32>, tensor<1x2xi32>) {
  %0 = quant_peft.simulate_quant none %x : tensor<4xf32>
  %1 = quant_peft.dropout %0, %key rate 0.0 : tensor<4xf32>, !key
  %2 = quant_peft.scatter add %x into %1 at %none axis 0 : tensor<4xf32>, tensor<4xf32>, tensor<0x2xi32>
  %wrapped = quant_peft.wrap_key %words : tensor<1x2xi32> -> !key
  %3 = quant_peft.key_data %wrapped : !key -> tensor<1x2xi32>
  return %2, %3 : tensor<4xf32>, tensor<1x2xi32>
}
