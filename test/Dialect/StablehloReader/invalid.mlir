// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @format(%x: tensor<f32>) {
  // expected-error @+1 {{expected a format such as e8m7}}
  %0 = stablehlo.reduce_precision %x, format = bf16 : tensor<f32>
  return
}

// -----

func.func @applies(%x: tensor<4xf32>, %z: tensor<f32>) {
  // expected-error @+1 {{'applies' needs exactly one input}}
  %0:2 = stablehlo.reduce(%x init: %z), (%x init: %z) applies stablehlo.add across dimensions = [0]
      : (tensor<4xf32>, tensor<4xf32>, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
  return
}

// -----

func.func @convolution(%x: tensor<1x4x1xf32>) {
  // expected-error @+1 {{has no window attribute 'step'}}
  %0 = stablehlo.convolution(%x, %x) dim_numbers = [b, 0, f]x[i, 0, o]->[b, 0, f], window = {step = [1]}
  return
}

// -----

func.func @shard_map(%x: tensor<4xf32>) {
  // expected-error @+1 {{'sdy.manual_computation' is not supported}}
  %0 = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"x"}]>]
  return
}

// -----

func.func @unpaired_axes(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 'x'}}
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  return
}

// -----

func.func @half_range(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected ':'}}
  %0 = stablehlo.slice %x [1] : (tensor<4xf32>) -> tensor<1xf32>
  return
}

// -----

func.func @operand_count(%x: tensor<4xf32>) {
  // expected-error @+1 {{number of operands and types do not match}}
  %0 = stablehlo.add %x, %x : (tensor<4xf32>) -> tensor<4xf32>
  return
}
