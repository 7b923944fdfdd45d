// RUN: quant-peft-opt %s --split-input-file --quant-peft-convert-stablehlo --quant-peft-pack-layers \
// RUN:   --quant-peft-outline-globals --quant-peft-normalize --quant-peft-form-kernels \
// RUN:   | FileCheck %s --implicit-check-not="call @"

// Two reads at one index share the computation.
// CHECK-LABEL: @elementwise_chain
// CHECK: call @kernel_0(%arg0)
// CHECK: private @kernel_0
// CHECK: math.exp
// CHECK: arith.mulf
func.func @elementwise_chain(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.exponential %x : tensor<8xf32>
  %1 = stablehlo.multiply %0, %0 : tensor<8xf32>
  return %1 : tensor<8xf32>
}

// -----

// CHECK-LABEL: @needed_by_two_kernels
// CHECK: %[[EXP:.*]] = call @kernel_0(%arg0)
// CHECK: call @kernel_1(%[[EXP]])
// CHECK: call @kernel_2(%[[EXP]])
func.func @needed_by_two_kernels(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = stablehlo.exponential %x : tensor<8xf32>
  %1 = stablehlo.negate %0 : tensor<8xf32>
  %2 = stablehlo.sqrt %0 : tensor<8xf32>
  return %1, %2 : tensor<8xf32>, tensor<8xf32>
}

// -----

// CHECK-LABEL: @conversions_are_repeated
// CHECK: call @kernel_0(%arg0)
// CHECK: call @kernel_1(%arg0)
func.func @conversions_are_repeated(%x: tensor<8xf16>) -> (tensor<8xf32>, tensor<8xf32>) {
  %0 = stablehlo.convert %x : (tensor<8xf16>) -> tensor<8xf32>
  %1 = stablehlo.negate %0 : tensor<8xf32>
  %2 = stablehlo.sqrt %0 : tensor<8xf32>
  return %1, %2 : tensor<8xf32>, tensor<8xf32>
}

// -----

// The broadcast would repeat the reduction, which takes its neighbours along.
// CHECK-LABEL: @norm
// CHECK: %[[SCALE:.*]] = call @kernel_0(%arg0) : {{.*}} -> tensor<4xf32>
// CHECK: call @kernel_1({{.*}}%[[SCALE]]
// CHECK: private @kernel_0
// CHECK: arith.mulf
// CHECK: "reduction"
// CHECK: math.rsqrt
// CHECK: private @kernel_1
func.func @norm(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.multiply %x, %x : tensor<4x8xf32>
  %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4x8xf32>, tensor<f32>) -> tensor<4xf32>
  %2 = stablehlo.rsqrt %1 : tensor<4xf32>
  %3 = stablehlo.broadcast_in_dim %2, dims = [0] : (tensor<4xf32>) -> tensor<4x8xf32>
  %4 = stablehlo.multiply %x, %3 : tensor<4x8xf32>
  return %4 : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: @prologue_and_epilogue
// CHECK: %[[ROWS:.*]] = call @kernel_0(%arg0)
// CHECK: call @kernel_1(%[[ROWS]],
// CHECK: private @kernel_0
// CHECK: math.exp
// CHECK: exec.tile_rows
// CHECK: private @kernel_1
// CHECK: exec.matmul
// CHECK: math.tanh
func.func @prologue_and_epilogue(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = quant_peft.weight "w" : tensor<8x8xf32>
  %0 = stablehlo.exponential %x : tensor<4x8xf32>
  %1 = quant_peft.dense %0, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  %2 = stablehlo.tanh %1 : tensor<4x8xf32>
  return %2 : tensor<4x8xf32>
}

// -----

// Layers of one shape share kernels, whatever their weights and functions.
// CHECK-LABEL: @first
// CHECK: call @kernel_0
// CHECK: call @kernel_1
// CHECK-LABEL: @second
// CHECK: call @kernel_0
// CHECK: call @kernel_1
// CHECK-NOT: @kernel_2
func.func @first(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = quant_peft.weight "a" : tensor<8x8xf32>
  %y = quant_peft.dense %x, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

func.func @second(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %w = quant_peft.weight "b" : tensor<8x8xf32>
  %y = quant_peft.dense %x, %w : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

// CHECK-LABEL: @differ_in_a_constant
// CHECK: call @kernel_0
// CHECK: call @kernel_1
func.func @differ_in_a_constant(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %two = stablehlo.constant dense<2.0> : tensor<8xf32>
  %three = stablehlo.constant dense<3.0> : tensor<8xf32>
  %0 = stablehlo.multiply %x, %two : tensor<8xf32>
  %1 = stablehlo.multiply %x, %three : tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}

// -----

// A reduction of each row joins the kernel that spreads it over the row.
// CHECK-LABEL: func.func @norm
// CHECK: call @
// CHECK: func.func private
// CHECK: "reduction"{{.*}}exec.per_row
// CHECK: arith.divf
func.func @norm(%x: tensor<4x64xf32>) -> tensor<4x64xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<4x64xf32>, tensor<f32>) -> tensor<4xf32>
  %spread = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<4xf32>) -> tensor<4x64xf32>
  %y = stablehlo.divide %x, %spread : tensor<4x64xf32>
  return %y : tensor<4x64xf32>
}
