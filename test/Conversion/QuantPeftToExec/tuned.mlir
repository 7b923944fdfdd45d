// RUN: quant-peft-opt %s --convert-quant-peft-to-exec | quant-peft-opt | FileCheck %s

// CHECK-LABEL: @simulate
// CHECK: exec.map_groups %arg0 along [1] by 32 signed : tensor<4x64xf32> -> tensor<4x64xf32> prepare
// CHECK: } apply {
// CHECK: quant_peft.simulate_quant <q4_0> %{{.*}} along [0, 1]
func.func @simulate(%w: tensor<4x64xf32>) -> tensor<4x64xf32> {
  %0 = quant_peft.simulate_quant q4_0 %w : tensor<4x64xf32>
  %1 = quant_peft.simulate_quant <q4_0> %0 along [0, 1] : tensor<4x64xf32>
  return %1 : tensor<4x64xf32>
}

// CHECK-LABEL: @quantize
// CHECK: %[[PIECES:.*]] = exec.map_groups %arg0 along [0] by 4096 : tensor<?x8xf32> -> tensor<?x8xf32>
// CHECK: exec.map_groups %[[PIECES]] along [0] : tensor<?x8xf32> -> tensor<1x8xf32> prepare
// CHECK-NOT: apply
// CHECK: arith.trunci {{.*}} to i4
func.func @quantize(%w: tensor<?x8xf32>) -> tensor<?x8xi4> {
  %codes, %scale = quant_peft.quantize <int4> %w along [0] : (tensor<?x8xf32>) -> (tensor<?x8xi4>, tensor<1x8xf32>)
  return %codes : tensor<?x8xi4>
}

// Only special values are narrowed by conversion.
// CHECK-LABEL: @affine
// CHECK-NOT: arith.mulf {{.*}} : f16
// CHECK: scf.if
// CHECK-NEXT: arith.mulf {{.*}} : f16
func.func @affine(%x: tensor<8xf16>, %s: f16) -> tensor<8xi8> {
  %q = quant_peft.affine_quantize %x scale %s offset %s : (tensor<8xf16>, f16, f16) -> tensor<8xi8>
  return %q : tensor<8xi8>
}

// CHECK-LABEL: @scatter
// CHECK: cf.assert {{.*}}tuned.mlir:[[# @LINE + 4]] needs indices in [0, 4) on axis 0
// CHECK: exec.scatter {{.*}} axis 0
// CHECK: arith.addf {{.*}} : f32
func.func @scatter(%d: tensor<4xbf16>, %i: tensor<4xi32>) -> tensor<4xbf16> {
  %y = quant_peft.scatter add %d into %d at %i axis -1 : tensor<4xbf16>, tensor<4xbf16>, tensor<4xi32>
  return %y : tensor<4xbf16>
}

// The 15 bits of a bf16 magnitude are two digits.
// CHECK-LABEL: @prune
// CHECK-COUNT-2: exec.histogram
// CHECK-NOT: exec.histogram
func.func @prune(%x: tensor<100xbf16>) -> tensor<100xbf16> {
  %y, %threshold = quant_peft.prune magnitude %x : tensor<100xbf16>
  return %y : tensor<100xbf16>
}
