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

func.func @steps_from_data(%n: tensor<i32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  // expected-error @+1 {{needs a number of steps that follows from integer constants}}
  %0 = stablehlo.while(%i = %n) : tensor<i32> cond {
    %more = stablehlo.compare GT, %i, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    stablehlo.return %zero : tensor<i32>
  }
  return
}

// -----

func.func @endless(%x: tensor<f32>) {
  %true = stablehlo.constant dense<true> : tensor<i1>
  // expected-error @+1 {{unrolling 'stablehlo.while' makes more than 200000 ops}}
  %0 = stablehlo.while(%y = %x) : tensor<f32> cond {
    stablehlo.return %true : tensor<i1>
  } do {
    stablehlo.return %y : tensor<f32>
  }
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
