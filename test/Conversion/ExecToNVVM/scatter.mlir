// RUN: quant-peft-opt %s --split-input-file --quant-peft-plan-pipeline=target=cuda --quant-peft-generate-cuda-code \
// RUN:   | FileCheck %s --implicit-check-not='llvm.func @scatter'

// Every launch first looks for an earlier failure.
// CHECK: llvm.func @scatter_copy
// CHECK: cf.assert
// CHECK: llvm.func @scatter_claims
// CHECK: cf.assert
// CHECK: llvm.atomicrmw umax {{.*}} i64
// CHECK: llvm.atomicrmw umin {{.*}} !llvm.ptr<3>, i32
func.func @lines(%x: tensor<512x64xf32>, %i: tensor<512x64xi32>) -> tensor<512x64xf32> {
  %y = quant_peft.scatter add %x into %x at %i axis 1 : tensor<512x64xf32>, tensor<512x64xf32>, tensor<512x64xi32>
  return %y : tensor<512x64xf32>
}

// -----

// CHECK: llvm.func @scatter_copy
// CHECK: llvm.func @scatter_unique
// CHECK-NOT: nvvm.barrier
func.func @unique(%x: tensor<64xf32>, %i: tensor<64xi32>) -> tensor<64xf32> {
  %y = quant_peft.scatter add %x into %x at %i axis 0 unique : tensor<64xf32>, tensor<64xf32>, tensor<64xi32>
  return %y : tensor<64xf32>
}

// -----

// CHECK: llvm.func @scatter_copy
// CHECK: llvm.func @scatter_clear
// CHECK: llvm.func @scatter_link
// CHECK: llvm.atomicrmw xchg
// CHECK: llvm.func @scatter_lists
// CHECK: llvm.func @scatter_claims
func.func @long(%x: tensor<99999xf32>, %i: tensor<99999xi32>) -> tensor<99999xf32> {
  %y = quant_peft.scatter add %x into %x at %i axis 0 : tensor<99999xf32>, tensor<99999xf32>, tensor<99999xi32>
  return %y : tensor<99999xf32>
}
