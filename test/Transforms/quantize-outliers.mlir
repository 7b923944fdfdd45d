// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --quant-peft-quantize='scheme=int8 int8-activations' | FileCheck %s

!x = tensor<3x4xf32>

// CHECK-LABEL: @uneven_gain
// CHECK: quant_peft.int_einsum
// CHECK-NOT: int8_activations
// CHECK-SAME: its input has outliers
func.func @uneven_gain(%ids: tensor<3xi32>) -> tensor<3x10xf32> {
  %table = quant_peft.weight "table" : tensor<10x4xf32>
  %gain = arith.constant dense<[1.0, 2.0, 17.0, 1.0]> : tensor<4xf32>
  %rows = quant_peft.embed %table[%ids] : (tensor<10x4xf32>, tensor<3xi32>) -> !x
  %gains = stablehlo.broadcast_in_dim %gain, dims = [1] : (tensor<4xf32>) -> !x
  %x = stablehlo.multiply %rows, %gains : !x
  %y = quant_peft.einsum "ab,cb->ac" %x, %table : (!x, tensor<10x4xf32>) -> tensor<3x10xf32>
  return %y : tensor<3x10xf32>
}

// CHECK-LABEL: @even_gain
// CHECK: quant_peft.int_einsum {{.*}} int8_activations
func.func @even_gain(%ids: tensor<3xi32>) -> tensor<3x10xf32> {
  %table = quant_peft.weight "table" : tensor<10x4xf32>
  %gain = arith.constant dense<[1.0, 2.0, 15.0, 1.0]> : tensor<4xf32>
  %rows = quant_peft.embed %table[%ids] : (tensor<10x4xf32>, tensor<3xi32>) -> !x
  %gains = stablehlo.broadcast_in_dim %gain, dims = [1] : (tensor<4xf32>) -> !x
  %x = stablehlo.multiply %rows, %gains : !x
  %y = quant_peft.einsum "ab,cb->ac" %x, %table : (!x, tensor<10x4xf32>) -> tensor<3x10xf32>
  return %y : tensor<3x10xf32>
}
