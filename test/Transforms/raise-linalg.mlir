// RUN: quant-peft-opt %s --quant-peft-raise | FileCheck %s

// CHECK-LABEL: @matmul
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: %[[Y:.*]] = quant_peft.dense %arg0, %[[W]] : {{.*}} -> tensor<?x2xf32>
// CHECK-NEXT: return %[[Y]]
func.func @matmul(%x: tensor<?x4xf32>) -> tensor<?x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %empty = tensor.empty(%rows) : tensor<?x2xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x2xf32>) -> tensor<?x2xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x2xf32>) outs(%init : tensor<?x2xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}

// CHECK-LABEL: @batch_matmul
// CHECK: quant_peft.einsum "abc,acd->abd" %arg0
func.func @batch_matmul(%x: tensor<5x3x4xf32>) -> tensor<5x3x2xf32> {
  %w = quant_peft.weight "w" : tensor<5x4x2xf32>
  %init = arith.constant dense<0.0> : tensor<5x3x2xf32>
  %y = linalg.batch_matmul ins(%x, %w : tensor<5x3x4xf32>, tensor<5x4x2xf32>) outs(%init : tensor<5x3x2xf32>) -> tensor<5x3x2xf32>
  return %y : tensor<5x3x2xf32>
}

// CHECK-LABEL: @starts_from_bias
// CHECK: %[[B:.*]] = quant_peft.weight "b"
// CHECK-NEXT: %[[Y:.*]] = quant_peft.dense %arg0, %{{.*}} bias %[[B]]
// CHECK-NEXT: return %[[Y]]
func.func @starts_from_bias(%x: tensor<3x4xf32>) -> tensor<3x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2xf32>
  %empty = tensor.empty() : tensor<3x2xf32>
  %init = linalg.broadcast ins(%b : tensor<2xf32>) outs(%empty : tensor<3x2xf32>) dimensions = [0]
  %y = linalg.matmul ins(%x, %w : tensor<3x4xf32>, tensor<4x2xf32>) outs(%init : tensor<3x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @starts_from_residual
// CHECK: %[[Y:.*]] = quant_peft.dense %arg0, %{{[0-9]+}} :
// CHECK: linalg.generic {{.*}} ins(%[[Y]] : {{.*}}) outs(%arg1 :
// CHECK: arith.addf
func.func @starts_from_residual(%x: tensor<3x4xf32>, %residual: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %y = linalg.matmul ins(%x, %w : tensor<3x4xf32>, tensor<4x2xf32>) outs(%residual : tensor<3x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @repeated_for_each_batch
// CHECK: quant_peft.dense
// CHECK-NOT: linalg.batch_matmul
func.func @repeated_for_each_batch(%x: tensor<5x3x2xf32>, %room: tensor<5x2x2xf32>) -> tensor<5x3x2xf32> {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %all = linalg.broadcast ins(%w : tensor<2x2xf32>) outs(%room : tensor<5x2x2xf32>) dimensions = [0]
  %zero = arith.constant dense<0.0> : tensor<5x3x2xf32>
  %y = linalg.batch_matmul ins(%x, %all : tensor<5x3x2xf32>, tensor<5x2x2xf32>)
      outs(%zero : tensor<5x3x2xf32>) -> tensor<5x3x2xf32>
  return %y : tensor<5x3x2xf32>
}
