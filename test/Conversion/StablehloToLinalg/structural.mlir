// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --mlir-print-local-scope \
// RUN:   | FileCheck %s --implicit-check-not=hlo.

// CHECK-LABEL: @create
func.func @create() {
  // CHECK: arith.constant dense<-1> : tensor<i8>
  %0 = stablehlo.constant dense<255> : tensor<ui8>
  // CHECK: arith.constant dense<-1> : tensor<2x3xi8>
  %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<ui8>) -> tensor<2x3xui8>
  // CHECK: linalg.index 1
  %2 = stablehlo.iota dim = 1 : tensor<2x3xi32>
  return
}

// CHECK-LABEL: @rearrange
func.func @rearrange(%x: tensor<1x3xf32>, %m: tensor<2x3xf32>, %zero: tensor<f32>) {
  // CHECK: affine_map<(d0, d1, d2) -> (0, d2)>
  %0 = stablehlo.broadcast_in_dim %x, dims = [0, 2] : (tensor<1x3xf32>) -> tensor<4x5x3xf32>
  // CHECK: affine_map<(d0, d1) -> (d0, -d1 + 2)>
  %1 = stablehlo.reverse %m, dims = [1] : tensor<2x3xf32>
  // CHECK: tensor.collapse_shape %arg1
  %2 = stablehlo.reshape %m : (tensor<2x3xf32>) -> tensor<6xf32>
  // CHECK: ins(%arg1 : tensor<2x3xf32>) outs(%{{.*}} : tensor<3x2xf32>)
  %3 = stablehlo.transpose %m, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  // CHECK: tensor.concat dim(0) %arg0, %arg1
  %4 = stablehlo.concatenate %x, %m, dim = 0 : (tensor<1x3xf32>, tensor<2x3xf32>) -> tensor<3x3xf32>
  // CHECK: tensor.extract_slice %arg1[1, 0] [1, 2] [1, 2]
  %5 = stablehlo.slice %m [1:2, 0:3:2] : (tensor<2x3xf32>) -> tensor<1x2xf32>
  // CHECK: tensor.concat dim(0) {{.*}} (tensor<1x3xf32>, tensor<2x3xf32>)
  // CHECK: tensor.concat dim(1) {{.*}} (tensor<3x3xf32>, tensor<3x2xf32>)
  %6 = stablehlo.pad %m, %zero, low = [1, 0], high = [0, 2], interior = [0, 0] : (tensor<2x3xf32>, tensor<f32>) -> tensor<3x5xf32>
  return
}

// Starts are clamped, and an axis that is taken whole starts at 0.
// CHECK-LABEL: @dynamic_slices
// CHECK: arith.{{min|max}}si
// CHECK: %[[START:.*]] = arith.{{min|max}}si
// CHECK: %[[ROW:.*]] = tensor.extract_slice %arg0[%[[START]], 0] [1, 3]
// CHECK: arith.minui
// CHECK: %[[START:.*]] = arith.minsi
// CHECK: tensor.insert_slice %[[ROW]] into %arg0[%[[START]], 0] [1, 3]
func.func @dynamic_slices(%x: tensor<8x3xf32>, %i: tensor<i32>, %u: tensor<ui32>) -> tensor<8x3xf32> {
  %0 = stablehlo.dynamic_slice %x, %i, %i, sizes = [1, 3] : (tensor<8x3xf32>, tensor<i32>, tensor<i32>) -> tensor<1x3xf32>
  %1 = stablehlo.dynamic_update_slice %x, %0, %u, %u : (tensor<8x3xf32>, tensor<1x3xf32>, tensor<ui32>, tensor<ui32>) -> tensor<8x3xf32>
  return %1 : tensor<8x3xf32>
}

// CHECK-LABEL: @half_sums_in_single
// CHECK: iterator_types = ["parallel", "reduction"]
// CHECK: arith.addf {{.*}} : f32
// CHECK: arith.truncf
// CHECK: arith.mulf {{.*}} : f32
// CHECK: arith.truncf
func.func @half_sums_in_single(%x: tensor<2x8xbf16>, %zero: tensor<bf16>) -> tensor<bf16> {
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<2x8xbf16>, tensor<bf16>) -> tensor<2xbf16>
  %1 = stablehlo.dot_general %0, %0, contracting_dims = [0] x [0] : (tensor<2xbf16>, tensor<2xbf16>) -> tensor<bf16>
  return %1 : tensor<bf16>
}

// CHECK-LABEL: @barrier
// CHECK-NEXT: return %arg0
func.func @barrier(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = stablehlo.optimization_barrier %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}
