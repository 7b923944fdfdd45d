// RUN: quant-peft-opt %s --quant-peft-assign-buffers | FileCheck %s --implicit-check-not=exec.copy

func.func private @step(%x: tensor<10xf32>) -> tensor<10xf32> {
  %y = math.exp %x : tensor<10xf32>
  return %y : tensor<10xf32>
}

func.func private @update(%row: tensor<2xf32>, %cache: tensor<10xf32>) -> tensor<10xf32> {
  %y = tensor.insert_slice %row into %cache[4] [2] [1] : tensor<2xf32> into tensor<10xf32>
  return %y : tensor<10xf32>
}

// Three temporaries take turns in two aligned places.
// CHECK-LABEL: exec.entry @arena_reuse
// CHECK: %[[SIZE:.*]] = arith.constant 128 : index
// CHECK: exec.yield %[[SIZE]]
// CHECK: arith.constant 0 : index
// CHECK: exec.launch @step(%arg0)
// CHECK: arith.constant 64 : index
// CHECK: exec.launch @step
// CHECK: arith.constant 0 : index
// CHECK: exec.launch @step
// CHECK-NEXT: exec.launch @step(%{{.*}}) -> %arg1
func.func @arena_reuse(%x: tensor<10xf32>) -> tensor<10xf32> {
  %0 = call @step(%x) : (tensor<10xf32>) -> tensor<10xf32>
  %1 = call @step(%0) : (tensor<10xf32>) -> tensor<10xf32>
  %2 = call @step(%1) : (tensor<10xf32>) -> tensor<10xf32>
  %3 = call @step(%2) : (tensor<10xf32>) -> tensor<10xf32>
  return %3 : tensor<10xf32>
}

// CHECK-LABEL: exec.entry @donated_cache
// CHECK: exec.launch @update(%arg0, %arg1) -> %arg1
func.func @donated_cache(%row: tensor<2xf32>, %cache: tensor<10xf32> {quant_peft.donated_to = 0}) -> tensor<10xf32> {
  %y = call @update(%row, %cache) : (tensor<2xf32>, tensor<10xf32>) -> tensor<10xf32>
  return %y : tensor<10xf32>
}

// CHECK-LABEL: exec.entry @borrowed_cache
// CHECK: %[[BYTES:.*]] = arith.constant 40 : index
// CHECK: exec.copy %arg1 to %arg2 bytes %[[BYTES]]
// CHECK: exec.launch @update(%arg0, %arg1) -> %arg2
func.func @borrowed_cache(%row: tensor<2xf32>, %cache: tensor<10xf32>) -> tensor<10xf32> {
  %y = call @update(%row, %cache) : (tensor<2xf32>, tensor<10xf32>) -> tensor<10xf32>
  return %y : tensor<10xf32>
}

// CHECK-LABEL: exec.entry @old_cache_read_later
// CHECK: exec.copy %arg1 to %[[NEW:[0-9]+]]
// CHECK: exec.launch @update(%arg0, %arg1) -> %[[NEW]]
// CHECK: exec.launch @step(%arg1) -> %arg3
// CHECK: exec.copy %[[NEW]] to %arg1
func.func @old_cache_read_later(%row: tensor<2xf32>, %cache: tensor<10xf32> {quant_peft.donated_to = 0})
    -> (tensor<10xf32>, tensor<10xf32>) {
  %new = call @update(%row, %cache) : (tensor<2xf32>, tensor<10xf32>) -> tensor<10xf32>
  %y = call @step(%cache) : (tensor<10xf32>) -> tensor<10xf32>
  return %new, %y : tensor<10xf32>, tensor<10xf32>
}

// CHECK-LABEL: exec.entry @returned_twice
// CHECK: exec.launch @step(%arg0) -> %arg1
// CHECK: exec.copy %arg1 to %arg2
func.func @returned_twice(%x: tensor<10xf32>) -> (tensor<10xf32>, tensor<10xf32>) {
  %y = call @step(%x) : (tensor<10xf32>) -> tensor<10xf32>
  return %y, %y : tensor<10xf32>, tensor<10xf32>
}

// CHECK-LABEL: exec.entry @swapped_donors
// CHECK: exec.copy %arg1 to %[[B:[0-9]+]]
// CHECK: exec.copy %arg0 to %[[A:[0-9]+]]
// CHECK: exec.copy %[[B]] to %arg0
// CHECK: exec.copy %[[A]] to %arg1
func.func @swapped_donors(%a: tensor<10xf32> {quant_peft.donated_to = 0}, %b: tensor<10xf32> {quant_peft.donated_to = 1})
    -> (tensor<10xf32>, tensor<10xf32>) {
  return %b, %a : tensor<10xf32>, tensor<10xf32>
}
