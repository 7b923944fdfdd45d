// RUN: quant-peft-opt %s --quant-peft-outline-globals | FileCheck %s --implicit-check-not=exec.global

// Globals lie in the order of their first use, at multiples of 64.
// CHECK: exec.global @[[SHARED:.*]] at 0 {
// CHECK-NEXT: quant_peft.weight "shared"
// CHECK: exec.global @[[TABLE:.*]] at 128 {
// CHECK-NEXT: arith.constant dense<[1, 2]>
// CHECK: exec.global @[[FAKE:.*]] at 192 {
// CHECK-NEXT: quant_peft.weight "w"
// CHECK-NEXT: quant_peft.simulate_quant

// CHECK-LABEL: @prefill
// CHECK-NEXT: exec.constant @[[SHARED]] : tensor<17xf32>
// CHECK-NEXT: exec.constant @[[TABLE]]
// CHECK-NEXT: arith.constant dense<7>
func.func @prefill() -> (tensor<17xf32>, tensor<2xi32>, tensor<2xi32>) {
  %shared = quant_peft.weight "shared" : tensor<17xf32>
  %unused = quant_peft.weight "unused" : tensor<4xf32>
  %table = arith.constant dense<[1, 2]> : tensor<2xi32>
  %splat = arith.constant dense<7> : tensor<2xi32>
  return %shared, %table, %splat : tensor<17xf32>, tensor<2xi32>, tensor<2xi32>
}

// CHECK-LABEL: @decode
// CHECK-NEXT: exec.constant @[[SHARED]]
// CHECK-NEXT: exec.constant @[[FAKE]]
// CHECK-NEXT: quant_peft.simulate_quant <int4> %arg0
func.func @decode(%x: tensor<4xf32>) -> (tensor<17xf32>, tensor<4xf32>, tensor<4xf32>) {
  %shared = quant_peft.weight "shared" : tensor<17xf32>
  %w = quant_peft.weight "w" : tensor<4xf32>
  %early = quant_peft.simulate_quant <int4> %w along [0] : tensor<4xf32>
  %late = quant_peft.simulate_quant <int4> %x along [0] : tensor<4xf32>
  return %shared, %early, %late : tensor<17xf32>, tensor<4xf32>, tensor<4xf32>
}
