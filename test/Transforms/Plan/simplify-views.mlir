// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=q4_0 --quant-peft-pack-layers=target=cuda \
// RUN:   --quant-peft-outline-globals --quant-peft-normalize --cse --quant-peft-simplify-views | FileCheck %s

!x = tensor<8x32xf16>
!w = tensor<32x32xf16>

// CHECK-LABEL: func.func @last_row
// CHECK: tensor.extract_slice %arg0[7, 0] [1, 32]
// CHECK: exec.matmul {{.*}} -> tensor<1x32xf32>
func.func @last_row(%x: !x) -> tensor<1x32xf16> {
  %w = quant_peft.weight "w" : !w
  %all = quant_peft.dense %x, %w : (!x, !w) -> !x
  %last = tensor.extract_slice %all[7, 0] [1, 32] [1, 1] : !x to tensor<1x32xf16>
  return %last : tensor<1x32xf16>
}

// CHECK-LABEL: func.func @all_rows_needed
// CHECK: exec.matmul {{.*}} -> tensor<8x32xf32>
// CHECK-NOT: exec.matmul
// CHECK: tensor.extract_slice
func.func @all_rows_needed(%x: !x) -> (!x, tensor<1x32xf16>) {
  %w = quant_peft.weight "w" : !w
  %all = quant_peft.dense %x, %w : (!x, !w) -> !x
  %last = tensor.extract_slice %all[7, 0] [1, 32] [1, 1] : !x to tensor<1x32xf16>
  return %all, %last : !x, tensor<1x32xf16>
}

// CHECK-LABEL: func.func @split_heads
// CHECK-NOT: tensor.collapse_shape
// CHECK: tensor.expand_shape %arg0 {{\[}}[0], [1, 2]]
func.func @split_heads(%x: tensor<?x8xf32>) -> tensor<?x2x4xf32> {
  %zero = arith.constant 0 : index
  %rows = tensor.dim %x, %zero : tensor<?x8xf32>
  %flat = tensor.collapse_shape %x [[0, 1]] : tensor<?x8xf32> into tensor<?xf32>
  %y = tensor.expand_shape %flat [[0, 1, 2]] output_shape [%rows, 2, 4] : tensor<?xf32> into tensor<?x2x4xf32>
  return %y : tensor<?x2x4xf32>
}
