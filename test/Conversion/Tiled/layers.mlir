// RUN: quant-peft-opt %s --quant-peft-lower-layers-for-tiles | FileCheck %s --check-prefix=LAYERS
// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg --quant-peft-normalize --quant-peft-decompose-for-tiles \
// RUN:   | FileCheck %s --check-prefix=PARTS
// RUN: quant-peft-opt %s --quant-peft-import-pipeline --quant-peft-kernels-pipeline='target=tiled local-memory=500000' \
// RUN:   | FileCheck %s

// LAYERS-LABEL: func.func @layer
// LAYERS: tiled.dot

// PARTS-LABEL: func.func @layer
// PARTS: tiled.dot
// PARTS-LABEL: func.func @lookup
// PARTS: exec.take

// The contraction is the first axis and the fastest, so the accumulator stays.
// CHECK: tiled.grid [4096, 64, 256] block {{.*}} order [{{.}}, {{.}}, 0]
// CHECK: tiled.copy_in {{.*}} : tensor<4096x256xi4>
// CHECK: tiled.tiles first
// CHECK: tiled.dot
// CHECK: tiled.tiles last
// CHECK: arith.addf
// CHECK: math.tanh
// CHECK: tiled.copy_out
func.func @layer(%x: tensor<64x4096xf32>, %codes: tensor<4096x256xi4>, %scale: tensor<1x256xf32>,
                 %bias: tensor<256xf32>) -> tensor<64x256xf32> {
  %y = quant_peft.int_dense <int4> %x, %codes scale %scale bias %bias
      : (tensor<64x4096xf32>, tensor<4096x256xi4>, tensor<1x256xf32>, tensor<256xf32>) -> tensor<64x256xf32>
  %z = math.tanh %y : tensor<64x256xf32>
  return %z : tensor<64x256xf32>
}

// CHECK: tiled.copy_in {{.*}} picking
func.func @lookup(%table: tensor<100x256xf32>, %ids: tensor<5xi32>) -> tensor<5x256xf32> {
  %rows = quant_peft.embed %table[%ids] : (tensor<100x256xf32>, tensor<5xi32>) -> tensor<5x256xf32>
  return %rows : tensor<5x256xf32>
}
