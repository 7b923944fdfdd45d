// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --quant-peft-raise | FileCheck %s

// CHECK-LABEL: @reshaped
// CHECK: %[[B:.*]] = quant_peft.weight "b"
// CHECK-NEXT: %[[Y:.*]] = quant_peft.dense %arg0, %{{.*}} bias %[[B]]
// CHECK-NEXT: return %[[Y]]
func.func @reshaped(%x: tensor<1x4xf32>) -> tensor<1x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  %1 = stablehlo.reshape %b : (tensor<2xf32>) -> tensor<1x2xf32>
  %y = stablehlo.add %0, %1 : tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}

// CHECK-LABEL: @broadcast
// CHECK: %[[B:.*]] = quant_peft.weight "b"
// CHECK-NEXT: %[[Y:.*]] = quant_peft.dense %arg0, %{{.*}} bias %[[B]]
// CHECK-NEXT: return %[[Y]]
func.func @broadcast(%x: tensor<2x4xf32>) -> tensor<2x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x4xf32>, tensor<4x2xf32>) -> tensor<2x2xf32>
  %1 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<2xf32>) -> tensor<2x2xf32>
  %y = stablehlo.add %1, %0 : tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}

// The extents would fit, but this weight varies by row.
// CHECK-LABEL: @along_rows
// CHECK: quant_peft.dense %arg0, %{{[0-9]+}} :
// CHECK: arith.addf
func.func @along_rows(%x: tensor<2x4xf32>) -> tensor<2x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x4xf32>, tensor<4x2xf32>) -> tensor<2x2xf32>
  %1 = stablehlo.broadcast_in_dim %b, dims = [0] : (tensor<2xf32>) -> tensor<2x2xf32>
  %y = stablehlo.add %0, %1 : tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}

// CHECK-LABEL: @product_also_returned
// CHECK: %[[PRODUCT:.*]] = quant_peft.dense %arg0, %{{[0-9]+}} :
// CHECK: arith.addf
// CHECK: return %[[PRODUCT]],
func.func @product_also_returned(%x: tensor<4xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  %y = stablehlo.add %0, %b : tensor<2xf32>
  return %0, %y : tensor<2xf32>, tensor<2xf32>
}
