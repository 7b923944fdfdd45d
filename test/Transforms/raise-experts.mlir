// RUN: quant-peft-opt %s --quant-peft-raise | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-raise --quant-peft-pack-layers | FileCheck %s --check-prefix=PACKED

// The biases of a stack are no lookup table.
// CHECK-LABEL: @slice
// CHECK:     %[[KERNELS:.*]] = quant_peft.weight "kernels"
// CHECK:     quant_peft.experts %{{.*}}, %[[KERNELS]][%{{.*}}] : (tensor<4xf32>, tensor<2x4x3xf32>, tensor<i32>)
// CHECK-NOT: quant_peft.embed
func.func @slice(%x: tensor<1x4xf32>, %which: tensor<index>) -> tensor<1x3xf32> {
  %kernels = quant_peft.weight "kernels" : tensor<2x4x3xf32>
  %biases = quant_peft.weight "biases" : tensor<2x3xf32>
  %i = tensor.extract %which[] : tensor<index>
  %kernel = tensor.extract_slice %kernels[%i, 0, 0] [1, 4, 3] [1, 1, 1] : tensor<2x4x3xf32> to tensor<4x3xf32>
  %bias = tensor.extract_slice %biases[%i, 0] [1, 3] [1, 1] : tensor<2x3xf32> to tensor<1x3xf32>
  %y = linalg.matmul ins(%x, %kernel : tensor<1x4xf32>, tensor<4x3xf32>) outs(%bias : tensor<1x3xf32>) -> tensor<1x3xf32>
  return %y : tensor<1x3xf32>
}

// CHECK-LABEL: @gather
// CHECK:     quant_peft.experts %arg0, %{{.*}} transposed : (tensor<5x4xf32>, tensor<2x3x4xf32>, tensor<5xi32>)
// CHECK-NOT: quant_peft.embed

// PACKED-LABEL: @gather
// PACKED: %[[CHECKED:[0-9]+]] = linalg.generic {{.*}} ins(%{{[0-9]+}} : tensor<5xi32>)
// PACKED: cf.assert {{.*}} needs experts from 0 to 1
// PACKED: exec.matmul %{{.*}}, %{{.*}}, %[[CHECKED]]
func.func @gather(%x: tensor<5x4xf32>, %ids: tensor<5xi32>, %start: tensor<5x3xf32>) -> tensor<5x3xf32> {
  %kernels = quant_peft.weight "transposed" : tensor<2x3x4xf32>
  %picked = quant_peft.embed %kernels[%ids] : (tensor<2x3x4xf32>, tensor<5xi32>) -> tensor<5x3x4xf32>
  %y = linalg.batch_matvec ins(%picked, %x : tensor<5x3x4xf32>, tensor<5x4xf32>) outs(%start : tensor<5x3xf32>) -> tensor<5x3xf32>
  return %y : tensor<5x3xf32>
}
