// RUN: quant-peft-opt %s --quant-peft-branch-on-stacks --quant-peft-raise | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-branch-on-stacks --quant-peft-raise \
// RUN:   | not quant-peft-opt --quant-peft-instrument-inputs 2>&1 | FileCheck %s --check-prefix=CALIBRATE

// CALIBRATE: calibration cannot observe a layer in a branch, or in a loop that is not unrolled

// The biases of a stack are no lookup table.
// CHECK-LABEL: @expert
// CHECK: scf.if
// CHECK: tensor.extract_slice %{{.*}}[0, 0, 0]
// CHECK: quant_peft.dense
// CHECK: } else {
// CHECK: tensor.extract_slice %{{.*}}[1, 0, 0]
// CHECK: quant_peft.dense
// CHECK-NOT: quant_peft.embed
func.func @expert(%x: tensor<1x4xf32>, %which: tensor<index>) -> tensor<1x3xf32> {
  %kernels = quant_peft.weight "kernels" : tensor<2x4x3xf32>
  %biases = quant_peft.weight "biases" : tensor<2x3xf32>
  %i = tensor.extract %which[] : tensor<index>
  %kernel = tensor.extract_slice %kernels[%i, 0, 0] [1, 4, 3] [1, 1, 1] : tensor<2x4x3xf32> to tensor<4x3xf32>
  %bias = tensor.extract_slice %biases[%i, 0] [1, 3] [1, 1] : tensor<2x3xf32> to tensor<1x3xf32>
  %y = linalg.matmul ins(%x, %kernel : tensor<1x4xf32>, tensor<4x3xf32>) outs(%bias : tensor<1x3xf32>) -> tensor<1x3xf32>
  return %y : tensor<1x3xf32>
}
