// RUN: %host_opt %s --split-input-file --verify-diagnostics=only-expected \
// RUN:   --transform-interpreter --canonicalize --cse | FileCheck %s

// A layer takes its producers and its consumer into one loop. Groups stay whole.
// CHECK-LABEL: func @fuse
// CHECK:       scf.for
// CHECK:         scf.for
// CHECK-DAG:       quant_peft.embed {{.*}} -> tensor<2x64xf32>
// CHECK-DAG:       quant_peft.quantize {{.*}} -> (tensor<64x8xi4>, tensor<2x8xf16>)
// CHECK:           quant_peft.int_dense {{.*}} -> tensor<2x8xf32>
// CHECK:           linalg.exp
// CHECK-NOT:   quant_peft
// CHECK:       return
func.func @fuse(%table: tensor<9x64xf32>, %ids: tensor<6xi32>, %w: tensor<64x32xf32>, %b: tensor<32xf32>)
    -> tensor<6x32xf32> {
  %x = quant_peft.embed %table[%ids] : (tensor<9x64xf32>, tensor<6xi32>) -> tensor<6x64xf32>
  %codes, %scale = quant_peft.quantize <q4_0> %w along [0]
      : (tensor<64x32xf32>) -> (tensor<64x32xi4>, tensor<2x32xf16>)
  %y = quant_peft.int_dense <q4_0> %x, %codes scale %scale bias %b
      : (tensor<6x64xf32>, tensor<64x32xi4>, tensor<2x32xf16>, tensor<32xf32>) -> tensor<6x32xf32>
  %empty = tensor.empty() : tensor<6x32xf32>
  %z = linalg.exp ins(%y : tensor<6x32xf32>) outs(%empty : tensor<6x32xf32>) -> tensor<6x32xf32>
  return %z : tensor<6x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %last = transform.structured.match ops{["linalg.exp"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loops:2 = transform.structured.fuse %last tile_sizes [2, 8]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
    transform.yield
  }
}

// -----

func.func @shared(%w: tensor<64x32xf32>) -> tensor<64x32xf32> {
  // expected-error @+1 {{cannot be tiled along axis 0, whose elements share scales}}
  %fake = quant_peft.simulate_quant <int4> %w along [0] : tensor<64x32xf32>
  return %fake : tensor<64x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %op = transform.structured.match interface{TilingInterface} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.tile_using_for %op tile_sizes [8, 0]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}

// -----

// An axis of extent 1 is sliced like any other, unless it belongs to a scale.
// CHECK-LABEL: func @one_column
// CHECK:       scf.forall
// CHECK:         %[[TILE:.*]] = quant_peft.dense {{.*}} -> tensor<2x1xf32>
// CHECK:         tensor.parallel_insert_slice %[[TILE]] into {{.*}} [2, 1] [1, 1]
func.func @one_column(%x: tensor<6x4xf32>, %w: tensor<4x1xf32>) -> tensor<6x1xf32> {
  %y = quant_peft.dense %x, %w : (tensor<6x4xf32>, tensor<4x1xf32>) -> tensor<6x1xf32>
  return %y : tensor<6x1xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %op = transform.structured.match interface{TilingInterface} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.tile_using_forall %op num_threads [3, 1]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}

// -----

// The axis that pairs scales with offsets is no loop.
// CHECK-LABEL: func @offsets
// CHECK:       scf.for
// CHECK:         quant_peft.quantize {{.*}} -> (tensor<64x8xi4>, tensor<2x8x2xf16>)
// CHECK:         quant_peft.int_dense {{.*}} -> tensor<6x8xf32>
func.func @offsets(%x: tensor<6x64xf32>, %w: tensor<64x32xf32>) -> tensor<6x32xf32> {
  %codes, %scale = quant_peft.quantize <q4_1> %w along [0]
      : (tensor<64x32xf32>) -> (tensor<64x32xi4>, tensor<2x32x2xf16>)
  %y = quant_peft.int_dense <q4_1> %x, %codes scale %scale
      : (tensor<6x64xf32>, tensor<64x32xi4>, tensor<2x32x2xf16>) -> tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}

module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %last = transform.structured.match ops{["quant_peft.int_dense"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.fuse %last tile_sizes [0, 8]
        : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
}
