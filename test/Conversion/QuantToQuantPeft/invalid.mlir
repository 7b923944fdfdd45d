// RUN: quant-peft-opt %s --convert-quant-to-quant-peft --split-input-file --verify-diagnostics

func.func @f(%x: f32) {
  // expected-error @+1 {{it is no ranked tensor of a uniform type}}
  %q = quant.qcast %x : f32 to !quant.uniform<i8:f32, 1.0>
  return
}

// -----

func.func @f(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{has 3 scales for 4 elements}}
  %q = "stablehlo.uniform_quantize"(%x) : (tensor<2x4xf32>) -> tensor<2x4x!quant.uniform<i8:f32:1, {1.0, 2.0, 4.0}>>
  return
}

// -----

!codes = tensor<2x!quant.uniform<i8:f32, 1.0>>
func.func @f(%q: !codes) {
  // expected-error @+1 {{on quantized types needs ranked tensors, one result and no region}}
  %r:2 = "stablehlo.optimization_barrier"(%q, %q) : (!codes, !codes) -> (!codes, !codes)
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{on quantized types needs a value of its storage type}}
  %q = "stablehlo.constant"() <{value = dense<1.0> : tensor<2xf32>}> : () -> tensor<2x!quant.uniform<i8:f32, 1.0>>
  return
}

// -----

func.func @f(%q: tensor<2x!quant.uniform<i8:f32, 1.0>>) {
  // expected-error @+1 {{on quantized types needs one operand with the shape and the floats of its result}}
  %y = "stablehlo.uniform_dequantize"(%q) : (tensor<2x!quant.uniform<i8:f32, 1.0>>) -> tensor<3xf32>
  return
}
