// RUN: quant-peft-opt %s | quant-peft-opt --mlir-print-op-generic | quant-peft-opt --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: @noise
// CHECK: tiled.grid [%{{.*}}, 512] block [16, 256] order [1, 0] memory 65536 align 64 scratch [4096, 4096, 4096] sizes(%{{.*}}) -> tensor<?x512xi32>
// CHECK: %[[WORDS:.*]] = tiled.alloc 1 at 32768 : <8x128xi32>
// CHECK: tiled.tiles [8, 128]
// CHECK: tiled.prng_seed pallas %{{.*}}, %{{.*}}
// CHECK: tiled.prng_random_bits %[[WORDS]] : <8x128xi32>
// CHECK: tiled.prng_random_bits %[[WORDS]] at %{{.*}}, %{{.*}}, %{{.*}} : <8x128xi32>
// CHECK: tiled.compute
// CHECK: tiled.threefry
// CHECK: tiled.philox
// CHECK: tiled.copy_out %{{.*}} at affine_map<(d0, d1) -> (d0, d1)> : <16x256xi32>
func.func @noise(%n: index, %k: i32) -> tensor<?x512xi32> {
  %y = tiled.grid [%n, 512] block [16, 256] order [1, 0] memory 65536 align 64
      scratch [4096, 4096, 4096] sizes(%n) -> tensor<?x512xi32> {
    %out = tiled.alloc 2 at 0 : <16x256xi32>
    %words = tiled.alloc 1 at 32768 : <8x128xi32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.prng_seed pallas %k, %k
      tiled.prng_random_bits %words : <8x128xi32>
      tiled.prng_random_bits %words at %top, %n, %n : <8x128xi32>
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %w = tiled.load %words : <8x128xi32>
        %a, %b = tiled.threefry %k, %k, %w, %w
        %c:4 = tiled.philox %k, %k, %a, %b, %a, %b
        tiled.store %c#3, %out : <16x256xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <16x256xi32>
    tiled.wait %out : <16x256xi32>
  }
  return %y : tensor<?x512xi32>
}

// CHECK-LABEL: @extremes
// CHECK: %[[OUT:.*]] = tiled.alloc 2 at 32768 zeroed : <16x8xf32>
// CHECK: tiled.copy_in %{{.*}} at affine_map<(d0, d1) -> (d1, 2, d0)> to %[[IN:.*]] : tensor<256x3x40xf32>, <16x256xf32>
// CHECK: tiled.wait %[[IN]]
// CHECK: tiled.keep_extreme signed %{{.*}}, %[[OUT]] every [1, 32] : <16x8xf32>
func.func @extremes(%x: tensor<256x3x40xf32>) -> tensor<40x8xf32> {
  %y = tiled.grid [40, 256] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x8xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 zeroed : <16x8xf32>
    tiled.copy_in %x at affine_map<(i, j) -> (j, 2, i)> to %in : tensor<256x3x40xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.keep_extreme signed %v, %out every [1, 32] : <16x8xf32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <16x8xf32>
    tiled.wait %out : <16x8xf32>
  }
  return %y : tensor<40x8xf32>
}
