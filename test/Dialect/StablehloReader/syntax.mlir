// RUN: quant-peft-opt %s | FileCheck %s
// RUN: quant-peft-opt %s | quant-peft-opt | FileCheck %s

// CHECK-LABEL: @types
func.func @types(%x: tensor<2xf32>, %p: tensor<2xi1>) {
  // CHECK: "stablehlo.add"(%arg0, %arg0) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %0 = stablehlo.add %x, %x : tensor<2xf32>
  // CHECK: "stablehlo.convert"(%arg0) : (tensor<2xf32>) -> tensor<2xf16>
  %1 = stablehlo.convert %x : (tensor<2xf32>) -> tensor<2xf16>
  // CHECK: "stablehlo.select"(%arg1, %arg0, %arg0) : (tensor<2xi1>, tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %2 = stablehlo.select %p, %x, %x : tensor<2xi1>, tensor<2xf32>
  // CHECK: "chlo.is_inf"(%arg0) : (tensor<2xf32>) -> tensor<2xi1>
  %3 = chlo.is_inf %x : tensor<2xf32> -> tensor<2xi1>
  // CHECK: "stablehlo.optimization_barrier"(%arg0, %arg1) {note} : {{.*}} -> (tensor<2xf32>, tensor<2xi1>)
  %4:2 = stablehlo.optimization_barrier {note} %x, %p : tensor<2xf32>, tensor<2xi1>
  // CHECK: "stablehlo.constant"() {value = dense<[1, 2]> : tensor<2xui8>} : () -> tensor<2xui8>
  %5 = stablehlo.constant dense<[1, 2]> : tensor<2xui8>
  return
}

// CHECK-LABEL: @clauses
func.func @clauses(%x: tensor<2x3xf32>, %v: tensor<f32>, %i: tensor<i32>) {
  // CHECK: "stablehlo.transpose"(%arg0) {permutation = array<i64: 1, 0>}
  %0 = stablehlo.transpose %x, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  // CHECK: "stablehlo.reverse"(%arg0) {dimensions = array<i64: 1>}
  %1 = stablehlo.reverse %x, dims = [1] : tensor<2x3xf32>
  // CHECK: "stablehlo.broadcast_in_dim"(%arg1) {broadcast_dimensions = array<i64>}
  %2 = stablehlo.broadcast_in_dim %v, dims = [] : (tensor<f32>) -> tensor<2xf32>
  // CHECK: "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> tensor<2xi32>
  %3 = stablehlo.iota dim = 0 : tensor<2xi32>
  // CHECK: "stablehlo.concatenate"(%arg0, %arg0) {dimension = 1 : i64}
  %4 = stablehlo.concatenate %x, %x, dim = 1 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x6xf32>
  // CHECK: "stablehlo.dynamic_slice"(%arg0, %arg2, %arg2) {slice_sizes = array<i64: 1, 3>}
  %5 = stablehlo.dynamic_slice %x, %i, %i, sizes = [1, 3] : (tensor<2x3xf32>, tensor<i32>, tensor<i32>) -> tensor<1x3xf32>
  // CHECK: {edge_padding_high = array<i64: 0, 2>, edge_padding_low = array<i64: -1, 0>, interior_padding = array<i64: 0, 1>}
  %6 = stablehlo.pad %x, %v, low = [-1, 0], high = [0, 2], interior = [0, 1] : (tensor<2x3xf32>, tensor<f32>) -> tensor<1x7xf32>
  // CHECK: {exponent_bits = 8 : i32, mantissa_bits = 7 : i32}
  %7 = stablehlo.reduce_precision %x, format = e8m7 : tensor<2x3xf32>
  // CHECK: {limit_indices = array<i64: 2, 3>, start_indices = array<i64: 1, 0>, strides = array<i64: 1, 2>}
  %8 = stablehlo.slice %x [1:2, 0:3:2] : (tensor<2x3xf32>) -> tensor<1x2xf32>
  // CHECK: {compare_type = #stablehlo<comparison_type FLOAT>, comparison_direction = #stablehlo<comparison_direction LT>}
  %9 = stablehlo.compare LT, %v, %v, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
  // CHECK: "stablehlo.compare"(%arg2, %arg2) {comparison_direction = #stablehlo<comparison_direction EQ>}
  %10 = stablehlo.compare EQ, %i, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
  // CHECK: "stablehlo.rng"(%arg1, %arg1, %arg2) {distribution = "UNIFORM"}
  %11 = stablehlo.rng %v, %v, %i, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<i32>) -> tensor<f32>
  return
}

// Precision hints are read and dropped.
// CHECK-LABEL: @dot_general
// CHECK: {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [0], rhs_batching_dimensions = [0],
// CHECK-SAME: lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]>} :
func.func @dot_general(%x: tensor<2x3xf32>) {
  %0 = stablehlo.dot_general %x, %x, batching_dims = [0] x [0], contracting_dims = [1] x [1],
      precision = [DEFAULT, HIGHEST],
      algorithm = <lhs_precision_type = tf32, lhs_component_count = 1, allow_imprecise_accumulation = false>
      : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2xf32>
  return
}

// CHECK-LABEL: @reduce
func.func @reduce(%x: tensor<4xf32>, %n: tensor<4xi32>, %x0: tensor<f32>, %n0: tensor<i32>) {
  // CHECK: "stablehlo.reduce"(%arg0, %arg2) ({
  // CHECK-NEXT: ^bb0(%[[A:.*]]: tensor<f32>, %[[B:.*]]: tensor<f32>):
  // CHECK-NEXT: %[[SUM:.*]] = "stablehlo.add"(%[[A]], %[[B]])
  // CHECK-NEXT: "stablehlo.return"(%[[SUM]])
  // CHECK-NEXT: }) {dimensions = array<i64: 0>}
  %0 = stablehlo.reduce(%x init: %x0) applies stablehlo.add across dimensions = [0] : (tensor<4xf32>, tensor<f32>) -> tensor<f32>
  // CHECK: "stablehlo.reduce"(%arg0, %arg1, %arg2, %arg3) ({
  // CHECK-NEXT: ^bb0(%[[A:.*]]: tensor<f32>, %{{.*}}: tensor<i32>, %{{.*}}: tensor<f32>, %[[J:.*]]: tensor<i32>):
  // CHECK-NEXT: "stablehlo.return"(%[[A]], %[[J]]) : (tensor<f32>, tensor<i32>) -> ()
  %1:2 = stablehlo.reduce(%x init: %x0), (%n init: %n0) across dimensions = [0]
      : (tensor<4xf32>, tensor<4xi32>, tensor<f32>, tensor<i32>) -> (tensor<f32>, tensor<i32>)
    reducer(%a: tensor<f32>, %b: tensor<f32>) (%i: tensor<i32>, %j: tensor<i32>) {
      stablehlo.return %a, %j : tensor<f32>, tensor<i32>
    }
  return
}

// CHECK-LABEL: @while
// CHECK: "stablehlo.while"(%arg0) ({
// CHECK-NEXT: ^bb0(%[[GO:.*]]: tensor<i1>):
// CHECK-NEXT: "stablehlo.return"(%[[GO]])
// CHECK-NEXT: }, {
// CHECK: "stablehlo.not"
// CHECK: }) {note} : (tensor<i1>) -> tensor<i1>
func.func @while(%start: tensor<i1>) {
  %0 = stablehlo.while(%go = %start) : tensor<i1> attributes {note}
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %next = stablehlo.not %go : tensor<i1>
    stablehlo.return %next : tensor<i1>
  }
  return
}

// CHECK-LABEL: @calls
func.func @calls(%x: tensor<2xf32>) {
  // CHECK: "stablehlo.custom_call"(%arg0) {call_target_name = "mhlo.erf", version = 1 : i64}
  %0 = stablehlo.custom_call @mhlo.erf(%x) {version = 1} : (tensor<2xf32>) -> tensor<2xf32>
  // CHECK: "stablehlo.composite"(%arg0) {decomposition = @gelu, name = "my.gelu"}
  %1 = stablehlo.composite "my.gelu" %x {decomposition = @gelu} : (tensor<2xf32>) -> tensor<2xf32>
  return
}
