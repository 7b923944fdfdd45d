// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --quant-peft-raise | FileCheck %s

!x = tensor<3x64xf32>
!w = tensor<64x8xf32>
!y = tensor<3x8xf32>

// CHECK-LABEL: @by_channel
// CHECK: quant_peft.int_dense <int8:step=f32>
func.func @by_channel(%x: !x) -> !y {
  %codes = quant_peft.weight "codes" : tensor<64x8xi8>
  %scale = quant_peft.weight "scale" : tensor<8xf32>
  %levels = stablehlo.convert %codes : (tensor<64x8xi8>) -> !w
  %steps = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<8xf32>) -> !w
  %w = stablehlo.multiply %levels, %steps : !w
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @by_group_with_zero_points
// CHECK: quant_peft.int_dense <int4:group=32:asym>
func.func @by_group_with_zero_points(%x: !x) -> !y {
  %codes = quant_peft.weight "nibbles" : tensor<2x32x8xi4>
  %zero = quant_peft.weight "zero" : tensor<2x8xi4>
  %scale = quant_peft.weight "steps" : tensor<2x8xf32>
  %levels = stablehlo.convert %codes : (tensor<2x32x8xi4>) -> tensor<2x32x8xf32>
  %offset = stablehlo.convert %zero : (tensor<2x8xi4>) -> tensor<2x8xf32>
  %offsets = stablehlo.broadcast_in_dim %offset, dims = [0, 2] : (tensor<2x8xf32>) -> tensor<2x32x8xf32>
  %steps = stablehlo.broadcast_in_dim %scale, dims = [0, 2] : (tensor<2x8xf32>) -> tensor<2x32x8xf32>
  %centred = stablehlo.subtract %levels, %offsets : tensor<2x32x8xf32>
  %groups = stablehlo.multiply %centred, %steps : tensor<2x32x8xf32>
  %w = stablehlo.reshape %groups : (tensor<2x32x8xf32>) -> !w
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @scales_at_run_time
// CHECK-NOT: quant_peft.int_
// CHECK: return
func.func @scales_at_run_time(%x: !x, %steps: !w) -> !y {
  %codes = quant_peft.weight "codes" : tensor<64x8xi8>
  %levels = stablehlo.convert %codes : (tensor<64x8xi8>) -> !w
  %w = stablehlo.multiply %levels, %steps : !w
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @rounded_to_eight_bits
// CHECK-NOT: quant_peft.int_
// CHECK: return
func.func @rounded_to_eight_bits(%x: !x) -> !y {
  %codes = quant_peft.weight "codes" : tensor<64x8xi8>
  %room = tensor.empty() : !w
  %w = linalg.map ins(%codes : tensor<64x8xi8>) outs(%room : !w) (%code: i8, %old: f32) {
    %step = arith.constant 0.3 : f32
    %level = arith.sitofp %code : i8 to f32
    %value = arith.mulf %level, %step : f32
    %narrow = arith.truncf %value : f32 to f8E4M3FN
    %wide = arith.extf %narrow : f8E4M3FN to f32
    linalg.yield %wide : f32
  }
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !y
  return %y : !y
}
