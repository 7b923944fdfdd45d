// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @seed_shape(%seed: tensor<2xi32>) {
  // expected-error @+1 {{all of {input, result} have same shape}}
  %0 = quant_peft.key %seed : tensor<2xi32> -> tensor<!quant_peft.key<threefry>>
  return
}

// -----

func.func @wide_pallas_seed(%seed: tensor<i64>) {
  // expected-error @+1 {{has a seed of 'i64', but a Pallas key takes 'i32'}}
  %0 = quant_peft.key %seed : tensor<i64> -> tensor<!quant_peft.key<pallas>>
  return
}

// -----

func.func @wrap(%words: tensor<2xi32>) {
  // expected-error @+1 {{has words of type 'tensor<2xi32>', expected 'tensor<1x2xi32>'}}
  %0 = quant_peft.wrap_key %words : tensor<2xi32> -> tensor<!quant_peft.key<pallas>>
  return
}

// -----

func.func @unwrap(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{has words of type 'tensor<4xi32>', expected 'tensor<2xi32>'}}
  %0 = quant_peft.key_data %key : tensor<!quant_peft.key<threefry>> -> tensor<4xi32>
  return
}

// -----

func.func @already_pallas(%key: tensor<!quant_peft.key<pallas>>) {
  // expected-error @+1 {{expected a threefry or philox key to a Pallas key}}
  %0 = quant_peft.to_pallas_key %key : tensor<!quant_peft.key<pallas>> -> tensor<!quant_peft.key<pallas>>
  return
}

// -----

func.func @pallas_shape(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{all of {input, result} have same shape}}
  %0 = quant_peft.to_pallas_key %key : tensor<!quant_peft.key<threefry>> -> tensor<2x!quant_peft.key<pallas>>
  return
}

// -----

func.func @split_pallas(%key: tensor<!quant_peft.key<pallas>>) {
  // expected-error @+1 {{cannot split '!quant_peft.key<pallas>'}}
  %0 = quant_peft.split %key : tensor<!quant_peft.key<pallas>> -> tensor<2x!quant_peft.key<pallas>>
  return
}

// -----

func.func @split_old_pallas(%key: tensor<!quant_peft.key<pallas_2024>>) {
  // expected-error @+1 {{cannot split '!quant_peft.key<pallas_2024>'}}
  %0 = quant_peft.split %key : tensor<!quant_peft.key<pallas_2024>> -> tensor<2x!quant_peft.key<pallas_2024>>
  return
}

// -----

func.func @split_generator(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{expected 'tensor<!quant_peft.key<threefry>>' with more axes at the end}}
  %0 = quant_peft.split %key : tensor<!quant_peft.key<threefry>> -> tensor<2x!quant_peft.key<philox>>
  return
}

// -----

func.func @split_sizes(%key: tensor<!quant_peft.key<threefry>>) {
  // expected-error @+1 {{has 0 sizes, expected 1}}
  %0 = quant_peft.split %key : tensor<!quant_peft.key<threefry>> -> tensor<?x!quant_peft.key<threefry>>
  return
}

// -----

func.func @fold_shapes(%keys: tensor<2x!quant_peft.key<threefry>>, %data: tensor<3xi32>) {
  // expected-error @+1 {{has data of type 'tensor<3xi32>', expected rank 0 or 'tensor<2xi32>'}}
  %0 = quant_peft.fold_in %keys, %data : tensor<2x!quant_peft.key<threefry>>, tensor<3xi32>
  return
}

// -----

func.func @counter_words(%words: tensor<2xi32>) {
  // expected-error @+1 {{has counters of type 'tensor<2xi32>', expected 4 words on the last axis}}
  %0 = quant_peft.philox4x32 %words, %words : tensor<2xi32>, tensor<2xi32>
  return
}

// -----

func.func @key_count(%key: tensor<2x2xi32>, %counter: tensor<3x2xi32>) {
  // expected-error @+1 {{has a key of type 'tensor<2x2xi32>', expected 'tensor<2xi32>' or 'tensor<3x2xi32>'}}
  %0 = quant_peft.threefry2x32 %key, %counter : tensor<2x2xi32>, tensor<3x2xi32>
  return
}
