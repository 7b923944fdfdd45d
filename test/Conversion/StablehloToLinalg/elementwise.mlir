// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo | FileCheck %s --implicit-check-not=hlo.

// CHECK-LABEL: @floats
// CHECK: arith.addf
// CHECK: math.tanh
// CHECK: math.erf
// CHECK: math.erf
// CHECK: arith.maximumf
// CHECK: arith.cmpf une
func.func @floats(%x: tensor<4xf32>) -> tensor<4xi1> {
  %0 = stablehlo.add %x, %x : tensor<4xf32>
  %1 = stablehlo.tanh %0 : tensor<4xf32>
  %2 = chlo.erf %1 : tensor<4xf32> -> tensor<4xf32>
  %3 = stablehlo.custom_call @mhlo.erf(%2) : (tensor<4xf32>) -> tensor<4xf32>
  %4 = stablehlo.maximum %3, %x : tensor<4xf32>
  %5 = stablehlo.compare NE, %4, %x, FLOAT : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
  return %5 : tensor<4xi1>
}

// CHECK-LABEL: @unsigned
// CHECK-SAME: %arg0: tensor<4xi8> {quant_peft.unsigned}
// CHECK-SAME: -> (tensor<4xi32> {quant_peft.unsigned}, tensor<4xi1>)
// CHECK: arith.divui
// CHECK: arith.extui
// CHECK: arith.cmpi ult
func.func @unsigned(%x: tensor<4xui8>, %y: tensor<4xui8>) -> (tensor<4xui32>, tensor<4xi1>) {
  %0 = stablehlo.divide %x, %y : tensor<4xui8>
  %1 = stablehlo.convert %0 : (tensor<4xui8>) -> tensor<4xui32>
  %2 = stablehlo.compare LT, %x, %y : (tensor<4xui8>, tensor<4xui8>) -> tensor<4xi1>
  return %1, %2 : tensor<4xui32>, tensor<4xi1>
}

// CHECK-LABEL: @boolean_sum
// CHECK: arith.ori
func.func @boolean_sum(%x: tensor<4xi1>, %y: tensor<4xi1>) -> tensor<4xi1> {
  %0 = stablehlo.add %x, %y : tensor<4xi1>
  return %0 : tensor<4xi1>
}

// CHECK-LABEL: @scalar_predicate
// CHECK: ins(%arg0, %arg1, %arg2 : tensor<i1>, tensor<4xf32>, tensor<4xf32>)
// CHECK: arith.select
func.func @scalar_predicate(%p: tensor<i1>, %x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.select %p, %x, %y : tensor<i1>, tensor<4xf32>
  return %0 : tensor<4xf32>
}

// CHECK-LABEL: @no_elements
// CHECK-NEXT: tensor.empty() : tensor<0x4xf32>
// CHECK-NEXT: return
func.func @no_elements(%x: tensor<0x4xf32>) -> tensor<0x4xf32> {
  %0 = stablehlo.negate %x : tensor<0x4xf32>
  return %0 : tensor<0x4xf32>
}
