// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --split-input-file --verify-diagnostics

func.func @custom_call(%x: tensor<4xf32>) {
  // expected-error @+1 {{unsupported op 'stablehlo.custom_call @my_kernel'}}
  %0 = stablehlo.custom_call @my_kernel(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @dynamic(%x: tensor<?xf32>) {
  // expected-error @+1 {{has the unsupported type 'tensor<?xf32>'; expected a static shape of integers, f16, bf16, f32 or f64}}
  %0 = stablehlo.negate %x : tensor<?xf32>
  return
}

// -----

func.func @complex(%x: tensor<complex<f32>>) {
  // expected-error @+1 {{has the unsupported type 'tensor<complex<f32>>'}}
  %0 = stablehlo.negate %x : tensor<complex<f32>>
  return
}

// -----

func.func @bitcast(%x: tensor<4xf32>) {
  // expected-error @+1 {{types of one width; others are not supported}}
  %0 = stablehlo.bitcast_convert %x : (tensor<4xf32>) -> tensor<4xi16>
  return
}

// -----

func.func @interior(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{interior and negative padding are not supported}}
  %0 = stablehlo.pad %x, %v, low = [0], high = [0], interior = [1] : (tensor<4xf32>, tensor<f32>) -> tensor<7xf32>
  return
}

// -----

func.func @each_kind_once(%x: tensor<2x2xf32>) {
  // expected-error @+1 {{unsupported op 'stablehlo.cholesky'}}
  %0 = "stablehlo.cholesky"(%x) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  %1 = "stablehlo.cholesky"(%0) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  // expected-error @+1 {{unsupported op 'stablehlo.fft'}}
  %2 = "stablehlo.fft"(%1) : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return
}
