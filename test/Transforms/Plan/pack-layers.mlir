// RUN: quant-peft-opt %s --quant-peft-pack-layers | FileCheck %s

// CHECK-LABEL: @quantized
// CHECK: %[[PANELS:.*]] = exec.pack {{.*}} columns = 16, depth = <64 by 32>, content = #quant_peft.scheme<q4_0>>
// CHECK: %[[ROWS:.*]] = exec.tile_rows %arg0 {{.*}} type = i8>
// CHECK: %[[Y:.*]] = exec.matmul %[[ROWS]], %[[PANELS]]
// CHECK: return %[[Y]]
func.func @quantized(%x: tensor<?x64xf32>) -> tensor<?x16xf32> {
  %c = quant_peft.weight "codes" : tensor<64x16xi4>
  %s = quant_peft.weight "scale" : tensor<2x16xf16>
  %y = quant_peft.int_dense <q4_0> %x, %c scale %s int8_activations : (tensor<?x64xf32>, tensor<64x16xi4>, tensor<2x16xf16>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// CHECK-LABEL: @stays_narrow
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: exec.pack %[[W]] {order = array<i64: 0, 2, 1>, {{.*}}batches = 5, columns = 2, depth = <4 by 4>, content = bf16>
// CHECK-NEXT: exec.tile_rows {{.*}} type = f32>
func.func @stays_narrow(%x: tensor<5x4xf32>) -> tensor<5x2xf32> {
  %w = quant_peft.weight "narrow" : tensor<5x4x2xbf16>
  %empty = tensor.empty() : tensor<5x4x2xf32>
  %wide = linalg.copy ins(%w : tensor<5x4x2xbf16>) outs(%empty : tensor<5x4x2xf32>) -> tensor<5x4x2xf32>
  %y = quant_peft.einsum "ei,eio->eo" %x, %wide : (tensor<5x4xf32>, tensor<5x4x2xf32>) -> tensor<5x2xf32>
  return %y : tensor<5x2xf32>
}

// CHECK-LABEL: @packed_at_run_time
// CHECK-NOT: exec.pack
// CHECK: exec.matmul {{.*}} tensor<1x2x32x16xf32>) -> tensor<8x32xf32>
func.func @packed_at_run_time(%a: tensor<8x32xf32>, %b: tensor<32x32xf32>) -> tensor<8x32xf32> {
  %init = arith.constant dense<0.0> : tensor<8x32xf32>
  %y = linalg.matmul ins(%a, %b : tensor<8x32xf32>, tensor<32x32xf32>) outs(%init : tensor<8x32xf32>) -> tensor<8x32xf32>
  return %y : tensor<8x32xf32>
}

// CHECK-LABEL: @too_few_rows
// CHECK: linalg.matmul
func.func @too_few_rows(%a: tensor<1x32xf32>, %b: tensor<32x16xf32>) -> tensor<1x16xf32> {
  %init = arith.constant dense<0.0> : tensor<1x16xf32>
  %y = linalg.matmul ins(%a, %b : tensor<1x32xf32>, tensor<32x16xf32>) outs(%init : tensor<1x16xf32>) -> tensor<1x16xf32>
  return %y : tensor<1x16xf32>
}

// CHECK-LABEL: @half_sums_in_single
// CHECK: arith.addf {{.*}} : f32
// CHECK: arith.truncf {{.*}} : f32 to f16
func.func @half_sums_in_single(%a: tensor<2x4xf16>, %b: tensor<4xf16>) -> tensor<2xf16> {
  %init = arith.constant dense<0.0> : tensor<2xf16>
  %y = linalg.matvec ins(%a, %b : tensor<2x4xf16>, tensor<4xf16>) outs(%init : tensor<2xf16>) -> tensor<2xf16>
  return %y : tensor<2xf16>
}

// Panels can hold neither doubles nor a scale per input.
// CHECK-LABEL: @no_layout
// CHECK: quant_peft.int_dense
// CHECK: quant_peft.dense
func.func @no_layout(%x: tensor<4xf32>) -> tensor<2xf64> {
  %c = quant_peft.weight "row_codes" : tensor<4x4xi4>
  %s = quant_peft.weight "row_scale" : tensor<4x1xf32>
  %w = quant_peft.weight "doubles" : tensor<4x2xf64>
  %h = quant_peft.int_dense <int4> %x, %c scale %s : (tensor<4xf32>, tensor<4x4xi4>, tensor<4x1xf32>) -> tensor<4xf32>
  %y = quant_peft.dense %h, %w : (tensor<4xf32>, tensor<4x2xf64>) -> tensor<2xf64>
  return %y : tensor<2xf64>
}
