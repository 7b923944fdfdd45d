// RUN: quant-peft-opt %s --split-input-file --quant-peft-import-pipeline --mlir-print-local-scope \
// RUN:   --quant-peft-kernels-pipeline='target=tiled local-memory=262144' | FileCheck %s

// Each tile folds the key once and draws once, and what follows is fused.
// CHECK-LABEL: func.func @blocked
// CHECK: tiled.grid [40, 600] block [16, 256]
// CHECK: tiled.copy_in %{{.*}} at affine_map<(d0, d1) -> (d0, d1)> to %[[IN:.*]] :
// CHECK: tiled.wait %[[IN]]
// CHECK: tiled.tiles [8, 128]
// CHECK: tiled.threefry
// CHECK-NOT: tiled.threefry
// CHECK: tiled.prng_seed threefry
// CHECK-NEXT: tiled.prng_random_bits %{{[0-9]+}} : <8x128xi32>
// CHECK-NEXT: tiled.compute
// CHECK: arith.addf
// CHECK-NOT: tiled.grid
func.func @blocked(%key: tensor<!quant_peft.key<threefry>>, %x: tensor<40x600xf32>) -> tensor<40x600xf32> {
  %u = quant_peft.sample_block uniform %key total [40, 600] block [16, 256] tile [8, 128]
      : tensor<!quant_peft.key<threefry>> -> tensor<40x600xf32>
  %y = arith.addf %u, %x : tensor<40x600xf32>
  return %y : tensor<40x600xf32>
}

// -----

// The steps down a column come last, and keep their block of the result.
// CHECK-LABEL: func.func @channels
// CHECK: tiled.grid [%{{.*}}, 2560] block [8, 2560] order [1, 0]
// CHECK: %[[OUT:.*]] = tiled.alloc 2 at {{[0-9]+}} zeroed : <1x2560xf32>
// CHECK: tiled.keep_extreme %{{.*}}, %[[OUT]]
// CHECK: tiled.copy_out %[[OUT]] at affine_map<(d0, d1) -> (0, d1)>
func.func @channels(%x: tensor<?x2560xf32>) -> tensor<?x2560xf32> {
  %y = quant_peft.simulate_quant int4 %x along [0] : tensor<?x2560xf32>
  return %y : tensor<?x2560xf32>
}

// -----

// A vector is one row. Its shifted values pass through scratch memory.
// CHECK-LABEL: func.func @affine
// CHECK: tiled.grid [1, 1000] block [1, 1000] {{.*}} scratch [512, 2016, 2016]
// CHECK: %[[SCRATCH:.*]] = tiled.alloc 1 at {{[0-9]+}} : <1x1000xf16>
// CHECK: tiled.store %{{.*}}, %[[SCRATCH]]
// CHECK: tiled.compute
// CHECK: tiled.load %[[SCRATCH]]
// CHECK: math.roundeven
func.func @affine(%x: tensor<1000xf16>) -> tensor<1000xi8> {
  %two = arith.constant 2.0 : f16
  %q = quant_peft.affine_quantize %x scale %two offset %two : (tensor<1000xf16>, f16, f16) -> tensor<1000xi8>
  return %q : tensor<1000xi8>
}

// -----

// Moving whole arrays takes no local memory.
// CHECK-LABEL: func.func @join
// CHECK-NOT: tiled.grid
// CHECK: tensor.concat
func.func @join(%x: tensor<4xf32>) -> tensor<8xf32> {
  %y = tensor.concat dim(0) %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
