// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @method(%x: tensor<4xf32>) {
  // expected-error @+1 {{Unknown prune_method 'bogus'; expected magnitude, random or reset}}
  %0 = quant_peft.prune bogus %x : tensor<4xf32>
  return
}

// -----

func.func @ratio(%x: tensor<4xf32>) {
  // expected-error @+1 {{has ratio -1.000000e-01, expected one in [0, 1]}}
  %0:2 = quant_peft.prune magnitude %x ratio -0.1 : tensor<4xf32>
  return
}

// -----

func.func @needless_draws(%x: tensor<4xf32>) {
  // expected-error @+1 {{by 'magnitude' takes no key or draws}}
  %0:2 = quant_peft.prune magnitude %x with %x : tensor<4xf32>, tensor<4xf32>
  return
}

// -----

func.func @no_draws(%x: tensor<4xf32>) {
  // expected-error @+1 {{by 'reset' needs a key or draws}}
  %0 = quant_peft.prune reset %x : tensor<4xf32>
  return
}

// -----

func.func @empty(%x: tensor<0xf32>) {
  // expected-error @+1 {{cannot find a threshold in the empty 'tensor<0xf32>'}}
  %0:2 = quant_peft.prune magnitude %x : tensor<0xf32>
  return
}

// -----

func.func @draws_shape(%x: tensor<4xf32>, %u: tensor<5xf32>) {
  // expected-error @+1 {{has draws of type 'tensor<5xf32>', expected 'tensor<4xf32>'}}
  %0 = quant_peft.prune random %x with %u : tensor<4xf32>, tensor<5xf32>
  return
}

// -----

func.func @no_signedness(%x: tensor<4xi8>) {
  // expected-error @+1 {{needs 'as signed' or 'as unsigned' for the 8-bit input}}
  %0:2 = quant_peft.prune magnitude %x : tensor<4xi8>
  return
}

// -----

func.func @zero_code(%x: tensor<4xi8>) {
  // expected-error @+1 {{has the zero code 128 for the input, expected one in [-128, 127]}}
  %0:2 = quant_peft.prune magnitude %x as signed zero 128 : tensor<4xi8>
  return
}

// -----

func.func @float_codes(%x: tensor<4xf32>) {
  // expected-error @+1 {{has an input of 'f32', but 'as' and 'zero' are for 'i8'}}
  %0:2 = quant_peft.prune magnitude %x zero 1 : tensor<4xf32>
  return
}

// -----

func.func @reset_method(%x: tensor<4xf32>) {
  // expected-error @+1 {{Unknown prune_method 'bogus'}}
  %0:1 = quant_peft.reset_optimizer bogus {"a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"]
  return
}

// -----

func.func @reset_ratio(%x: tensor<4xf32>) {
  // expected-error @+1 {{has ratio 2.000000e+00, expected one in [0, 1]}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"] ratio 2.0
  return
}

// -----

func.func @names(%x: tensor<4xf32>) {
  // expected-error @+1 {{has 0 names, expected 1}}
  %0 = "quant_peft.reset_optimizer"(%x) <{method = 0 : i32, names = [], params = [], keys = [], operandSegmentSizes = array<i32: 1, 0>}> : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @repeated_name(%x: tensor<4xf32>) {
  // expected-error @+1 {{lists the name "a/m" twice}}
  %0:2 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>, "a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"]
  return
}

// -----

func.func @repeated_parameter(%x: tensor<4xf32>) {
  // expected-error @+1 {{lists the parameter "a" twice}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>} params ["a", "a"] keys ["m"]
  return
}

// -----

func.func @zero_codes(%x: tensor<4xf32>) {
  // expected-error @+1 {{has 1 zero codes, expected 2: one for each key}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"] zero [0]
  return
}

// -----

func.func @reset_signedness(%codes: tensor<4xi8>) {
  // expected-error @+1 {{needs 'as signed' or 'as unsigned' for the 8-bit state 'a/m'}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %codes : tensor<4xi8>} params ["a"] keys ["m", "v"]
  return
}

// -----

func.func @state_type(%step: tensor<i64>) {
  // expected-error @+1 {{cannot prune the state 'a/m' of 'i64', expected floats or 'i8'}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %step : tensor<i64>} params ["a"] keys ["m", "v"]
  return
}

// -----

func.func @shared_shapes(%x: tensor<4xf32>, %long: tensor<5xf32>) {
  // expected-error @+1 {{cannot share the mask of 'tensor<4xf32>' with the state 'a/v' of type 'tensor<5xf32>'}}
  %0:2 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>, "a/v" = %long : tensor<5xf32>} params ["a"] keys ["m", "v"] shared_mask
  return
}

// -----

func.func @needless_key(%x: tensor<4xf32>, %key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{by 'magnitude' takes no key or draws}}
  %0:1 = quant_peft.reset_optimizer magnitude {"a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"] with (%key : tensor<!quant_peft.key<threefry>>)
  return
}

// -----

func.func @few_draws(%x: tensor<4xf32>) {
  // expected-error @+1 {{has 1 keys or draws, expected one key or 2 tensors of draws}}
  %0:2 = quant_peft.reset_optimizer random {"a/m" = %x : tensor<4xf32>, "a/v" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"] with (%x : tensor<4xf32>)
  return
}

// -----

func.func @reset_draws_shape(%x: tensor<4xf32>, %long: tensor<5xf32>) {
  // expected-error @+1 {{has draws of type 'tensor<5xf32>', expected 'tensor<4xf32>'}}
  %0:1 = quant_peft.reset_optimizer random {"a/m" = %x : tensor<4xf32>} params ["a"] keys ["m", "v"] with (%long : tensor<5xf32>)
  return
}
