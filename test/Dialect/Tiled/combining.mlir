// RUN: quant-peft-opt %s | quant-peft-opt --mlir-print-op-generic | quant-peft-opt | FileCheck %s

// CHECK: tiled.compute along [1, 0]
// CHECK: tiled.dot %{{.*}}, %{{.*}} to %{{.*}} axes [1, 0, 2]
// CHECK: tiled.tiles last [128, 8, 128]
func.func @dot() {
  %y = tiled.grid [256, 8, 128] block [128, 8, 128] order [1, 2, 0] memory 262144 align 32 -> tensor<8x128xf32> {
    %out = tiled.alloc 2 at 0 : <1x8x128xf32>
    %lhs = tiled.alloc 1 at 8192 : <128x8x1xf32>
    %rhs = tiled.alloc 1 at 16384 : <128x1x128xf32>
    %product = tiled.alloc 1 at 81920 : <1x8x128xf32>
    tiled.tiles [128, 8, 128] {
    ^bb0(%t0: index, %t1: index, %t2: index):
      tiled.compute along [1, 0] {
      ^bb0(%c0: index, %c1: index, %c2: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %lhs : <128x8x1xf32>
      }
      tiled.compute along [0, 2] {
      ^bb0(%c0: index, %c1: index, %c2: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %rhs : <128x1x128xf32>
      }
      tiled.dot %lhs, %rhs to %product axes [1, 0, 2] : <128x8x1xf32>, <128x1x128xf32>, <1x8x128xf32>
    }
    tiled.tiles last [128, 8, 128] {
    ^bb0(%t0: index, %t1: index, %t2: index):
      tiled.compute along [1, 2] {
      ^bb0(%c0: index, %c1: index, %c2: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %out : <1x8x128xf32>
      }
    }
    tiled.copy_out %out at affine_map<(k, i, j) -> (i, j)> : <1x8x128xf32>
    tiled.wait %out : <1x8x128xf32>
  }
  return
}

// CHECK: tiled.tiles first [8, 1]
// CHECK: tiled.reduce add %{{.*}} into %{{.*}} : <8x128xf32>, <8x1xf32>
func.func @reduce() {
  %y = tiled.grid [8, 256] block [8, 128] order [0, 1] memory 262144 align 32 -> tensor<8xf32> {
    %out = tiled.alloc 2 at 0 : <8x1xf32>
    %values = tiled.alloc 1 at 8192 : <8x128xf32>
    tiled.tiles first [8, 1] {
    ^bb0(%t0: index, %t1: index):
      tiled.compute {
      ^bb0(%c0: index, %c1: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %out : <8x1xf32>
      }
    }
    tiled.tiles [8, 128] {
    ^bb0(%t0: index, %t1: index):
      tiled.compute {
      ^bb0(%c0: index, %c1: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %values : <8x128xf32>
      }
      tiled.reduce add %values into %out : <8x128xf32>, <8x1xf32>
    }
    tiled.copy_out %out at affine_map<(i, k) -> (i)> : <8x1xf32>
    tiled.wait %out : <8x1xf32>
  }
  return
}

// CHECK: tiled.scatter %{{.*}} at %{{.*}} into
// CHECK: tiled.yield
func.func @scatter(%updates: tensor<200xf32>, %targets: tensor<200xindex>) {
  %y = tiled.grid [200, 300] block [128, 128] order [1, 0] memory 262144 align 32 -> tensor<300xf32> {
    %out = tiled.alloc 2 at 0 : <1x128xf32>
    %new = tiled.alloc 2 at 2048 : <128x1xf32>
    %at = tiled.alloc 2 at 4096 : <128x1xindex>
    tiled.copy_in %updates at affine_map<(u, i) -> (u)> to %new : tensor<200xf32>, <128x1xf32>
    tiled.copy_in %targets at affine_map<(u, i) -> (u)> to %at : tensor<200xindex>, <128x1xindex>
    tiled.wait %new : <128x1xf32>
    tiled.wait %at : <128x1xindex>
    tiled.tiles first [1, 128] {
    ^bb0(%t0: index, %t1: index):
      tiled.compute {
      ^bb0(%c0: index, %c1: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %out : <1x128xf32>
      }
    }
    tiled.scatter %new at %at into %out : <128x1xf32>, <128x1xindex>, <1x128xf32> {
    ^bb0(%old: f32, %update: f32):
      %sum = arith.addf %old, %update : f32
      tiled.yield %sum : f32
    }
    tiled.copy_out %out at affine_map<(u, i) -> (i)> : <1x128xf32>
    tiled.wait %out : <1x128xf32>
  }
  return
}

// CHECK: tiled.copy_in {{.*}} picking{{ ?}}(%{{.*}} : tensor<5xi32>)
func.func @lookup(%table: tensor<9x128xf32>, %ids: tensor<5xi32>) {
  %y = tiled.grid [5, 128] block [1, 128] order [0, 1] memory 262144 align 32 -> tensor<5x128xf32> {
    %out = tiled.alloc 2 at 0 : <1x128xf32>
    %in = tiled.alloc 2 at 2048 : <1x128xf32>
    tiled.copy_in %table at affine_map<(r, i) -> (r, i)> picking (%ids : tensor<5xi32>) to %in : tensor<9x128xf32>, <1x128xf32>
    tiled.wait %in : <1x128xf32>
    tiled.tiles [1, 128] {
    ^bb0(%t0: index, %t1: index):
      tiled.compute {
      ^bb0(%c0: index, %c1: index):
        %v = arith.constant 1.0 : f32
        tiled.store %v, %out : <1x128xf32>
      }
    }
    tiled.copy_out %out at affine_map<(r, i) -> (r, i)> : <1x128xf32>
    tiled.wait %out : <1x128xf32>
  }
  return
}
