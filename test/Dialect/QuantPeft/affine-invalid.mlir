// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @shape(%x: tensor<4x8xf16>, %s: f32, %o: f32) {
  // expected-error @+1 {{all of {input, result} have same shape}}
  %0 = quant_peft.affine_quantize %x scale %s offset %o : (tensor<4x8xf16>, f32, f32) -> tensor<8x4xi8>
  return
}

// -----

func.func @axis(%x: tensor<4x8xf16>, %s: f32, %o: f32) {
  // expected-error @+1 {{has axis -3, expected one in [-2, 2)}}
  %0 = quant_peft.affine_quantize %x scale %s offset %o axis -3 : (tensor<4x8xf16>, f32, f32) -> tensor<4x8xi8>
  return
}

// -----

func.func @no_axis(%x: tensor<4x8xf16>, %s: tensor<8xf32>, %o: f32) {
  // expected-error @+1 {{has a scale of type 'tensor<8xf32>', expected rank 0 or an axis}}
  %0 = quant_peft.affine_quantize %x scale %s offset %o : (tensor<4x8xf16>, tensor<8xf32>, f32) -> tensor<4x8xi8>
  return
}

// -----

func.func @channels(%x: tensor<4x8xf16>, %s: tensor<8xf32>, %o: f32) {
  // expected-error @+1 {{has a scale of type 'tensor<8xf32>', expected 'tensor<4xf32>'}}
  %0 = quant_peft.affine_quantize %x scale %s offset %o axis 0 : (tensor<4x8xf16>, tensor<8xf32>, f32) -> tensor<4x8xi8>
  return
}

// -----

func.func @inverse(%q: tensor<4xi8>, %s: f32, %o: tensor<1x4xf32>) {
  // expected-error @+1 {{has an offset of type 'tensor<1x4xf32>', expected 'tensor<4xf32>'}}
  %0 = quant_peft.affine_dequantize %q scale %s offset %o axis 0 : (tensor<4xi8>, f32, tensor<1x4xf32>) -> tensor<4xf32>
  return
}
