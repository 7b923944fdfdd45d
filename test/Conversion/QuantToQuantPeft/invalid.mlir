// RUN: quant-peft-opt %s --convert-quant-to-quant-peft --split-input-file --verify-diagnostics

func.func @f(%x: f32) {
  // expected-error @+1 {{it is no ranked tensor of a uniform type}}
  %q = quant.qcast %x : f32 to !quant.uniform<i8:f32, 1.0>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{its codes are not signed 4 or 8 bits around zero}}
  %q = quant.qcast %x : tensor<2xf32> to tensor<2x!quant.uniform<i8:f32, 1.0:3>>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{its codes are not signed 4 or 8 bits around zero}}
  %q = quant.qcast %x : tensor<2xf32> to tensor<2x!quant.uniform<u8:f32, 1.0>>
  return
}

// -----

func.func @f(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{it has blocks along several axes}}
  %q = quant.qcast %x : tensor<4x4xf32> to tensor<4x4x!quant.uniform<i8:f32:{0:2, 1:2}, {{1.0, 2.0}, {4.0, 8.0}}>>
  return
}

// -----

func.func @f(%x: tensor<2xf32>) {
  // expected-error @+1 {{the reciprocal of a scale does not fit in f32}}
  %q = quant.qcast %x : tensor<2xf32> to tensor<2x!quant.uniform<i8:f32, 3.0e38>>
  return
}
