// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --split-input-file --verify-diagnostics

func.func @custom_call(%x: tensor<4xf32>) {
  // expected-error @+1 {{unsupported op 'stablehlo.custom_call @my_kernel'}}
  %0 = stablehlo.custom_call @my_kernel(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @complex(%x: tensor<complex<f32>>) {
  // expected-error @+1 {{has the unsupported type 'tensor<complex<f32>>'}}
  %0 = stablehlo.negate %x : tensor<complex<f32>>
  return
}

// -----

func.func @no_condition(%x: tensor<f32>) {
  // expected-error @+1 {{expected a condition and a body that fit its operands}}
  %0 = "stablehlo.while"(%x) : (tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @too_little(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected to remove no more than there is}}
  %0 = stablehlo.pad %x, %v, low = [-9], high = [0], interior = [1] : (tensor<4xf32>, tensor<f32>) -> tensor<1xf32>
  return
}

// -----

func.func @no_combiner(%x: tensor<4xf32>, %i: tensor<1xi32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a region that combines two values}}
  %0 = "stablehlo.scatter"(%x, %i, %v) : (tensor<4xf32>, tensor<1xi32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @wide_window(%x: tensor<4xf32>, %i: tensor<1xi32>, %v: tensor<5xf32>) {
  // expected-error @+1 {{expected a window that fits in the operand}}
  %0 = "stablehlo.scatter"(%x, %i, %v) <{scatter_dimension_numbers =
      #stablehlo.scatter<update_window_dims = [0], scatter_dims_to_operand_dims = [0]>}> ({
  ^bb0(%old: tensor<f32>, %new: tensor<f32>):
    stablehlo.return %new : tensor<f32>
  }) : (tensor<4xf32>, tensor<1xi32>, tensor<5xf32>) -> tensor<4xf32>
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
