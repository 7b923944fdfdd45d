// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --quant-peft-raise \
// RUN:   | FileCheck %s --implicit-check-not='quant_peft.{{dense|einsum|int_|embed}}'

// CHECK-LABEL: @attention_scores
// CHECK: arith.mulf
func.func @attention_scores(%q: tensor<3x4xf32>, %k: tensor<5x4xf32>) -> tensor<3x5xf32> {
  %y = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<3x4xf32>, tensor<5x4xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

// Quantizing the frequencies would ruin the angles.
// CHECK-LABEL: @rotary_table
// CHECK: arith.mulf
func.func @rotary_table(%positions: tensor<1x1x3xf32>) -> tensor<1x4x3xf32> {
  %frequencies = quant_peft.weight "inv_freq" : tensor<4xf32>
  %0 = stablehlo.broadcast_in_dim %frequencies, dims = [1] : (tensor<4xf32>) -> tensor<1x4x1xf32>
  %y = stablehlo.dot_general %0, %positions, batching_dims = [0] x [0], contracting_dims = [2] x [1]
      : (tensor<1x4x1xf32>, tensor<1x1x3xf32>) -> tensor<1x4x3xf32>
  return %y : tensor<1x4x3xf32>
}

// CHECK-LABEL: @reshaped_rotary_table
// CHECK: arith.mulf
func.func @reshaped_rotary_table(%positions: tensor<3x1xf32>) -> tensor<3x4xf32> {
  %frequencies = quant_peft.weight "inv_freq" : tensor<4xf32>
  %0 = stablehlo.reshape %frequencies : (tensor<4xf32>) -> tensor<1x4xf32>
  %y = stablehlo.dot_general %positions, %0, contracting_dims = [1] x [0] : (tensor<3x1xf32>, tensor<1x4xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// CHECK-LABEL: @product_of_weights
// CHECK: arith.mulf
func.func @product_of_weights() -> tensor<4x4xf32> {
  %a = quant_peft.weight "a" : tensor<4x2xf32>
  %b = quant_peft.weight "b" : tensor<2x4xf32>
  %y = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (tensor<4x2xf32>, tensor<2x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// CHECK-LABEL: @lookup_of_columns
// CHECK: tensor.extract
func.func @lookup_of_columns(%ids: tensor<3x1xi32>) -> tensor<3x4xf32> {
  %table = quant_peft.weight "table" : tensor<4x4xf32>
  %y = "stablehlo.gather"(%table, %ids) {slice_sizes = array<i64: 4, 1>,
      dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [1], start_index_map = [1], index_vector_dim = 1>}
      : (tensor<4x4xf32>, tensor<3x1xi32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}
