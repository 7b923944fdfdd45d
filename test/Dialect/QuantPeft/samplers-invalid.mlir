// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @bits_type(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{draws 'i4', expected i8, i16, i32 or i64}}
  %0 = quant_peft.bits %key : tensor<!quant_peft.key<threefry>> -> tensor<4xi4>
  return
}

// -----

func.func @uniform_type(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{draws 'f64', expected f16, bf16 or f32}}
  %0 = quant_peft.uniform %key : tensor<!quant_peft.key<threefry>> -> tensor<4xf64>
  return
}

// -----

func.func @bernoulli_type(%p: f32) {
  // expected-error @+1 {{draws 'f32', expected i1}}
  %0 = quant_peft.stateful_bernoulli (%p : f32) : tensor<4xf32>
  return
}

// -----

func.func @batch(%keys: tensor<2x!quant_peft.key<threefry>>) {
  // expected-error @+1 {{returns 'tensor<4x2xf32>', expected a shape that starts with that of}}
  %0 = quant_peft.normal %keys : tensor<2x!quant_peft.key<threefry>> -> tensor<4x2xf32>
  return
}

// -----

func.func @sizes(%key: tensor<!quant_peft.key<threefry>>, %n: index) {
  // expected-error @+1 {{has 1 sizes, expected 2}}
  %0 = quant_peft.normal %key [%n] : tensor<!quant_peft.key<threefry>> -> tensor<?x?xf32>
  return
}

// -----

func.func @one_bound(%key: tensor<!quant_peft.key<threefry>>, %p: f32) {
  // expected-error @+1 {{has 1 parameters, expected 0 or 2}}
  %0 = quant_peft.uniform %key (%p : f32) : tensor<!quant_peft.key<threefry>> -> tensor<4xf32>
  return
}

// -----

func.func @no_probability(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{has 0 parameters, expected 1}}
  %0 = quant_peft.bernoulli %key : tensor<!quant_peft.key<threefry>> -> tensor<4xi1>
  return
}

// -----

func.func @broadcast(%key: tensor<!quant_peft.key<threefry>>, %p: tensor<3xf32>) {
  // expected-error @+1 {{has a parameter of type 'tensor<3xf32>', which does not broadcast to 'tensor<3x4xi1>'}}
  %0 = quant_peft.bernoulli %key (%p : tensor<3xf32>) : tensor<!quant_peft.key<threefry>> -> tensor<3x4xi1>
  return
}

// -----

func.func @pallas_bits(%key: tensor<!quant_peft.key<pallas>>) {
  // expected-error @+1 {{draws 64 bits, but a Pallas key gives only 32}}
  %0 = quant_peft.bits %key : tensor<!quant_peft.key<pallas>> -> tensor<4xi64>
  return
}

// -----

func.func @pallas_floats(%key: tensor<!quant_peft.key<pallas>>) {
  // expected-error @+1 {{draws 16 bits, but a Pallas key gives only 32}}
  %0 = quant_peft.sample_block normal %key total [4] block [4] tile [4] : tensor<!quant_peft.key<pallas>> -> tensor<4xbf16>
  return
}

// -----

func.func @rate(%key: tensor<!quant_peft.key<threefry>>, %x: tensor<4xf32>) {
  // expected-error @+1 {{has rate 1.500000e+00, expected one in [0, 1]}}
  %0 = quant_peft.dropout %x, %key rate 1.5 : tensor<4xf32>, tensor<!quant_peft.key<threefry>>
  return
}

// -----

func.func @ranks(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{has total, block and tile of ranks 2, 1 and 2, expected one rank above 0}}
  %0 = quant_peft.sample_block uniform %key total [16, 128] block [16] tile [8, 128] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @block_indices(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{has 1 block indices, expected 2}}
  %0 = quant_peft.sample_block uniform %key total [16, 128] block [16, 128] tile [8, 128] at [%i] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @empty_tile(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{has block [16, 128] and tile [0, 128], expected positive extents}}
  %0 = quant_peft.sample_block uniform %key total [16, 128] block [16, 128] tile [0, 128] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @negative_total(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{has a total of -1 on axis 0, expected at least 0}}
  %0 = quant_peft.sample_block uniform %key total [-1, 128] block [16, 128] tile [8, 128] at [%i, %i] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @ragged_block(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{tile [8, 128] does not divide block [12, 128] on axis 0}}
  %0 = quant_peft.sample_block uniform %key total [16, 128] block [12, 128] tile [8, 128] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @tile_numbers(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{numbers its tiles up to 8588894207, expected less than 2^32}}
  %0 = quant_peft.sample_block uniform %key total [65536, 1048576] block [16, 128] tile [8, 128] at [%i, %i] numbering_2024 : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @sample_shape(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{returns 'tensor<16x128xf32>', expected 'tensor<32x128xf32>'}}
  %0 = quant_peft.sample_block uniform %key total [32, 128] block [16, 128] tile [8, 128] : tensor<!quant_peft.key<threefry>> -> tensor<16x128xf32>
  return
}

// -----

func.func @keys_shape(%key: tensor<!quant_peft.key<threefry>>, %i: index) {
  // expected-error @+1 {{expected 'tensor<2x!quant_peft.key<threefry>>'}}
  %0 = quant_peft.blocked_fold_in %key total [32] block [16] tile [8] at [%i] : tensor<!quant_peft.key<threefry>> -> tensor<4x!quant_peft.key<threefry>>
  return
}
