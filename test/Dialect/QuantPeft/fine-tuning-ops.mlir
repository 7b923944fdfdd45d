// RUN: quant-peft-opt %s | quant-peft-opt | FileCheck %s
// RUN: quant-peft-opt %s --mlir-print-op-generic | quant-peft-opt | FileCheck %s
// RUN: quant-peft-opt %s --emit-bytecode | quant-peft-opt | FileCheck %s
// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg | mlir-opt \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=quant_peft.key --implicit-check-not="= quant_peft" \
// RUN:       --implicit-check-not=unrealized

!key = !quant_peft.key<threefry>
!tpu = !quant_peft.key<pallas>

// CHECK-LABEL: @simulate
func.func @simulate(%w: tensor<32x?xbf16>) {
  // CHECK: simulate_quant none %arg0 :
  %0 = quant_peft.simulate_quant none %w : tensor<32x?xbf16>
  // CHECK: simulate_quant int8 %arg0 along [1] :
  %1 = quant_peft.simulate_quant int8 %w along [1] : tensor<32x?xbf16>
  // CHECK: simulate_quant q4_0_transpose %arg0 :
  %2 = quant_peft.simulate_quant q4_0_transpose %w : tensor<32x?xbf16>
  // CHECK: simulate_quant <sfp8:group=8> %arg0 along [1] :
  %3 = quant_peft.simulate_quant #quant_peft.scheme<sfp8:group=8> %w along [1] : tensor<32x?xbf16>
  return
}

// CHECK-LABEL: @blocks
func.func @blocks(%blocks: tensor<?x3x18xi8>) {
  // CHECK: unpack_q4_0 %arg0 : (tensor<?x3x18xi8>) -> (tensor<?x96xi4>, tensor<?x3xf16>)
  %codes, %scale = quant_peft.unpack_q4_0 %blocks : (tensor<?x3x18xi8>) -> (tensor<?x96xi4>, tensor<?x3xf16>)
  // CHECK: pack_q4_0 %{{.*}}, %{{.*}} : {{.*}} -> tensor<?x3x18xi8>
  %0 = quant_peft.pack_q4_0 %codes, %scale : (tensor<?x96xi4>, tensor<?x3xf16>) -> tensor<?x3x18xi8>
  return
}

// CHECK-LABEL: @affine
func.func @affine(%x: tensor<?x8xf16>, %s: tensor<8xf32>, %o: f32) {
  // CHECK: affine_quantize %arg0 scale %arg1 offset %arg2 axis -1 in f32 :
  %q = quant_peft.affine_quantize %x scale %s offset %o axis -1 in f32 : (tensor<?x8xf16>, tensor<8xf32>, f32) -> tensor<?x8xi8>
  // CHECK: affine_dequantize %0 scale %arg2 offset %arg2 :
  %y = quant_peft.affine_dequantize %q scale %o offset %o : (tensor<?x8xi8>, f32, f32) -> tensor<?x8xbf16>
  return
}

// CHECK-LABEL: @scatter
func.func @scatter(%d: tensor<?x3xf16>, %i: tensor<2x2xi64>, %u: tensor<2x?xf16>) {
  // CHECK: scatter add %arg2 into %arg0 at %arg1 axis -1 wrap_negative unique :
  %0 = quant_peft.scatter add %u into %d at %i axis -1 unique wrap_negative : tensor<2x?xf16>, tensor<?x3xf16>, tensor<2x2xi64>
  return
}

// CHECK-LABEL: @keys
// PLAIN: @keys({{.*}}) -> tensor<4x?xi64>
func.func @keys(%seeds: tensor<4xi32>, %n: index, %counter: tensor<4x4xi32>) -> tensor<4x?x!tpu> {
  // CHECK: quant_peft.key %arg0 : tensor<4xi32> -> tensor<4x!quant_peft.key<threefry>>
  %0 = quant_peft.key %seeds : tensor<4xi32> -> tensor<4x!key>
  // CHECK: fold_in %0, %arg0 :
  %1 = quant_peft.fold_in %0, %seeds : tensor<4x!key>, tensor<4xi32>
  // CHECK: split %1 [%arg1] :
  %2 = quant_peft.split %1 [%n] : tensor<4x!key> -> tensor<4x?x!key>
  // CHECK: to_pallas_key %2 :
  %3 = quant_peft.to_pallas_key %2 : tensor<4x?x!key> -> tensor<4x?x!tpu>
  // CHECK: key_data %0 :
  %4 = quant_peft.key_data %0 : tensor<4x!key> -> tensor<4x2xi32>
  // CHECK: wrap_key %4 :
  %5 = quant_peft.wrap_key %4 : tensor<4x2xi32> -> tensor<4x!quant_peft.key<philox>>
  // CHECK: threefry2x32 %4, %4 :
  %6 = quant_peft.threefry2x32 %4, %4 : tensor<4x2xi32>, tensor<4x2xi32>
  // CHECK: philox4x32 %4, %arg2 :
  %7 = quant_peft.philox4x32 %4, %counter : tensor<4x2xi32>, tensor<4x4xi32>
  return %3 : tensor<4x?x!tpu>
}

// CHECK-LABEL: @samplers
func.func @samplers(%key: tensor<!key>, %p: f32, %n: index) {
  // CHECK: bits %arg0 [%arg2] :
  %0 = quant_peft.bits %key [%n] : tensor<!key> -> tensor<2x?xi16>
  // CHECK: uniform %arg0 (%arg1, %arg1 : f32, f32) :
  %1 = quant_peft.uniform %key (%p, %p : f32, f32) : tensor<!key> -> tensor<4xbf16>
  // CHECK: bernoulli %arg0 (%1 : tensor<4xbf16>) [%arg2] :
  %2 = quant_peft.bernoulli %key (%1 : tensor<4xbf16>) [%n] : tensor<!key> -> tensor<?x4xi1>
  // CHECK: normal %arg0 :
  %3 = quant_peft.normal %key : tensor<!key> -> tensor<f32>
  // CHECK: dropout %1, %arg0 rate 2.500000e-01 :
  %4 = quant_peft.dropout %1, %key rate 0.25 : tensor<4xbf16>, tensor<!key>
  // CHECK: set_seed %arg0 :
  quant_peft.set_seed %key : tensor<!key>
  // CHECK: stateful_bits [%arg2] : tensor<?xi32>
  %5 = quant_peft.stateful_bits [%n] : tensor<?xi32>
  // CHECK: stateful_uniform : tensor<4xf32>
  %6 = quant_peft.stateful_uniform : tensor<4xf32>
  // CHECK: stateful_bernoulli (%arg1 : f32) : tensor<4xi1>
  %7 = quant_peft.stateful_bernoulli (%p : f32) : tensor<4xi1>
  // CHECK: stateful_normal : tensor<4xf16>
  %8 = quant_peft.stateful_normal : tensor<4xf16>
  return
}

// CHECK-LABEL: @blocked
func.func @blocked(%key: tensor<!tpu>, %p: f32, %n: index) {
  // CHECK: blocked_fold_in %arg0 total [%arg2, 512] block [16, 256] tile [8, 128] at [%arg2, %arg2] numbering_2024 :
  %0 = quant_peft.blocked_fold_in %key total [%n, 512] block [16, 256] tile [8, 128] at [%n, %n] numbering_2024
      : tensor<!tpu> -> tensor<2x2x!tpu>
  // CHECK: sample_block bernoulli %arg0 (%arg1 : f32) total [%arg2, 500] block [16, 256] tile [8, 128] :
  %1 = quant_peft.sample_block bernoulli %key (%p : f32) total [%n, 500] block [16, 256] tile [8, 128]
      : tensor<!tpu> -> tensor<?x500xi1>
  return
}

// CHECK-LABEL: @prune
func.func @prune(%x: tensor<?xf32>, %codes: tensor<8xi8>, %key: tensor<!key>) {
  // CHECK: prune magnitude %arg0 ratio 5.000000e-01 : tensor<?xf32>
  %y, %threshold = quant_peft.prune magnitude %x ratio 0.5 : tensor<?xf32>
  // CHECK: prune reset %arg1 as unsigned zero 127 with %arg2 :
  %0 = quant_peft.prune reset %codes as unsigned zero 127 with %key : tensor<8xi8>, tensor<!key>
  // CHECK: reset_optimizer random {"a\22/m" = %arg0 : tensor<?xf32>, "b.m" = %arg1 : tensor<8xi8>}
  // CHECK-SAME: params ["a\22", "b"] keys ["m"] as signed zero [-1] shared_mask with (%arg2 :
  %1:2 = quant_peft.reset_optimizer random {"a\22/m" = %x : tensor<?xf32>, "b.m" = %codes : tensor<8xi8>}
      params ["a\22", "b"] keys ["m"] as signed zero [-1] shared_mask with (%key : tensor<!key>)
  return
}
