// RUN: rm -rf %t
// RUN: split-file --leading-lines %s %t
// RUN: not quant-peft-translate --to-pallas %t/0.mlir 2>> %t/errors
// RUN: not quant-peft-translate --to-pallas %t/1.mlir 2>> %t/errors
// RUN: not quant-peft-translate --to-pallas %t/2.mlir 2>> %t/errors
// RUN: not quant-peft-translate --to-pallas %t/3.mlir 2>> %t/errors
// RUN: not quant-peft-translate --to-pallas %t/4.mlir 2>> %t/errors
// RUN: FileCheck %s < %t/errors

//--- 0.mlir
func.func @f(%x: tensor<8x128xi32>, %t: tensor<i32>) -> tensor<8x128xi32> {
  %k = tensor.extract %t[] : tensor<i32>
  %y = tiled.grid [8, 128] block [8, 128] order [0, 1] memory 65536 align 32 -> tensor<8x128xi32> {
    %out = tiled.alloc 2 at 0 : <8x128xi32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %big = arith.constant 100000000 : index
        %product = arith.muli %column, %big : index
        // CHECK: [[@LINE+1]]:{{.*}} an index of more than 32 bits has no form in Pallas
        %v = arith.divui %product, %big : index
        tiled.store %k, %out : <8x128xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <8x128xi32>
    tiled.wait %out : <8x128xi32>
  }
  return %y : tensor<8x128xi32>
}

//--- 1.mlir
func.func @f(%x: tensor<8x128xi32>, %t: tensor<i32>) -> tensor<8x128xi32> {
  %k = tensor.extract %t[] : tensor<i32>
  %y = tiled.grid [8, 128] block [8, 128] order [0, 1] memory 65536 align 32 -> tensor<8x128xi32> {
    %out = tiled.alloc 2 at 0 : <8x128xi32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %real = arith.sitofp %k : i32 to f32
        // CHECK: [[@LINE+1]]:{{.*}} 'math.isnormal' has no form in Pallas
        %v = math.isnormal %real : f32
        tiled.store %k, %out : <8x128xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <8x128xi32>
    tiled.wait %out : <8x128xi32>
  }
  return %y : tensor<8x128xi32>
}

//--- 2.mlir
func.func @f(%x: tensor<8x128xi32>, %t: tensor<i32>) -> tensor<8x128xi32> {
  %k = tensor.extract %t[] : tensor<i32>
  %y = tiled.grid [8, 128] block [8, 128] order [0, 1] memory 65536 align 32 -> tensor<8x128xi32> {
    %out = tiled.alloc 2 at 0 : <8x128xi32>
    %in = tiled.alloc 2 at 8192 : <8x128xi32>
    tiled.copy_in %x at affine_map<(i, j) -> (i, j)> to %in : tensor<8x128xi32>, <8x128xi32>
    tiled.wait %in : <8x128xi32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // CHECK: [[@LINE+1]]:{{.*}} a write to an input's buffer has no form in Pallas
        tiled.store %k, %in : <8x128xi32>
        tiled.store %k, %out : <8x128xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <8x128xi32>
    tiled.wait %out : <8x128xi32>
  }
  return %y : tensor<8x128xi32>
}

//--- 3.mlir
func.func @f(%x: tensor<8x128xi32>, %t: tensor<i32>) -> tensor<8x128xi32> {
  %k = tensor.extract %t[] : tensor<i32>
  %y = tiled.grid [8, 128] block [8, 128] order [0, 1] memory 65536 align 32 -> tensor<8x128xi32> {
    %out = tiled.alloc 2 at 0 : <8x128xi32>
    // CHECK: [[@LINE+1]]:{{.*}} a buffer with two copies has no form in Pallas
    %in = tiled.alloc 2 at 8192 : <8x128xi32>
    tiled.copy_in %x at affine_map<(i, j) -> (i, j)> to %in : tensor<8x128xi32>, <8x128xi32>
    tiled.wait %in : <8x128xi32>
    tiled.copy_in %x at affine_map<(i, j) -> (i, j)> to %in : tensor<8x128xi32>, <8x128xi32>
    tiled.wait %in : <8x128xi32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        tiled.store %k, %out : <8x128xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <8x128xi32>
    tiled.wait %out : <8x128xi32>
  }
  return %y : tensor<8x128xi32>
}

//--- 4.mlir
func.func @f(%x: tensor<8x128xi32>, %t: tensor<i32>) -> tensor<8x128xi32> {
  %k = tensor.extract %t[] : tensor<i32>
  %y = tiled.grid [8, 128] block [8, 128] order [0, 1] memory 65536 align 32 -> tensor<8x128xi32> {
    %out = tiled.alloc 2 at 0 : <8x128xi32>
    %in = tiled.alloc 2 at 8192 : <8x128xi32>
    tiled.tiles [4, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // CHECK: [[@LINE+1]]:{{.*}} a scratch buffer of several tiles has no form in Pallas
        tiled.store %k, %in : <8x128xi32>
        tiled.store %k, %out : <8x128xi32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <8x128xi32>
    tiled.wait %out : <8x128xi32>
  }
  return %y : tensor<8x128xi32>
}
