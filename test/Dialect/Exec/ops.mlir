// RUN: quant-peft-opt %s | quant-peft-opt | FileCheck %s
// RUN: quant-peft-opt %s --mlir-print-op-generic | quant-peft-opt | FileCheck %s

#codes = #exec.panels<batches = 1, columns = 16, depth = <64 by 32>, content = #quant_peft.scheme<q4_0>>
#floats = #exec.panels<batches = 2, columns = 17, depth = <5 by 5>, content = bf16>
#blocks = #exec.tiles<batches = 1, height = 4, depth = <64 by 32>, type = i8>
#chunks = #exec.tiles<batches = 2, height = 6, depth = <5 by 5>, type = f32>

// CHECK: @depth() attributes {depth = #exec.depth<576 by 128>}
func.func private @depth() attributes {depth = #exec.depth<576 by 128>}

// Panels take 18 bytes per block and column, tiles 40 per block and row.
// CHECK-LABEL: @codes
func.func @codes(%x: tensor<?x64xf32>, %c: tensor<64x16xi4>, %s: tensor<2x16xf16>) {
  // CHECK: exec.pack %arg1, %arg2 {order = array<i64: 1, 0>, panels = #exec.panels<batches = 1, columns = 16, depth = <64 by 32>, content = #quant_peft.scheme<q4_0>>}
  %packed = exec.pack %c, %s {order = array<i64: 1, 0>, panels = #codes} : (tensor<64x16xi4>, tensor<2x16xf16>) -> tensor<576xi8>
  // CHECK: exec.unpack %0 {{.*}} -> tensor<1x16x64xf32>
  %values = exec.unpack %packed {panels = #codes} : (tensor<576xi8>) -> tensor<1x16x64xf32>
  // CHECK: exec.tile_rows %arg0 {tiles = #exec.tiles<batches = 1, height = 4, depth = <64 by 32>, type = i8>}
  %rows = exec.tile_rows %x {tiles = #blocks} : (tensor<?x64xf32>) -> tensor<?x80xi8>
  // CHECK: exec.matmul %2, %0 {{.*}} -> tensor<?x16xf32>
  %y = exec.matmul %rows, %packed {tiles = #blocks, panels = #codes} : (tensor<?x80xi8>, tensor<576xi8>) -> tensor<?x16xf32>
  return
}

// The depth and the columns are both padded to 32.
// CHECK-LABEL: @floats
func.func @floats(%x: tensor<2x3x5xf32>, %w: tensor<2x5x17xbf16>) {
  // CHECK: exec.pack %arg1 {{.*}} content = bf16>} {{.*}} -> tensor<4096xi8>
  %packed = exec.pack %w {order = array<i64: 0, 2, 1>, panels = #floats} : (tensor<2x5x17xbf16>) -> tensor<4096xi8>
  // CHECK: exec.tile_rows %arg0 {{.*}} type = f32>} {{.*}} -> tensor<2x3x128xi8>
  %rows = exec.tile_rows %x {tiles = #chunks} : (tensor<2x3x5xf32>) -> tensor<2x3x128xi8>
  // CHECK: exec.matmul %1, %0 {{.*}} -> tensor<2x3x17xf32>
  %y = exec.matmul %rows, %packed {tiles = #chunks, panels = #floats} : (tensor<2x3x128xi8>, tensor<4096xi8>) -> tensor<2x3x17xf32>
  return
}

// CHECK-LABEL: exec.global @bias at 64 {
// CHECK: exec.yield %0 : tensor<4xf32>
exec.global @bias at 64 {
  %0 = quant_peft.weight "bias" : tensor<4xf32>
  exec.yield %0 : tensor<4xf32>
}

func.func private @kernel(tensor<?xf32>, tensor<4xf32>) -> tensor<4xf32>
func.func private @iota() -> tensor<4xf32>

// CHECK-LABEL: exec.entry @main (tensor<?xf32>) -> tensor<4xf32>
// CHECK-SAME: input_attrs = [{quant_peft.name = "x"}], result_attrs = [{}]} sizes {
// CHECK: exec.yield %arg0 : index
// CHECK: } body {
// CHECK: %[[BIAS:.*]] = exec.constant @bias : !exec.buffer
// CHECK: %[[TEMP:.*]] = exec.arena %arg0
// CHECK: exec.launch @iota() -> %[[TEMP]]{{$}}
// CHECK: exec.launch @kernel(%arg1, %[[BIAS]]) -> %[[TEMP]] extents[%arg0]
// CHECK: exec.copy %[[TEMP]] to %arg2 bytes %arg0
exec.entry @main (tensor<?xf32>) -> tensor<4xf32>
    attributes {input_attrs = [{quant_peft.name = "x"}], result_attrs = [{}]} sizes {
^bb0(%n: index):
  exec.yield %n : index
} body {
^bb0(%n: index, %x: !exec.buffer, %y: !exec.buffer):
  %bias = exec.constant @bias : !exec.buffer
  %temp = exec.arena %n
  exec.launch @iota() -> %temp
  exec.launch @kernel(%x, %bias) -> %temp extents [%n]
  exec.copy %temp to %y bytes %n
  exec.yield
}
