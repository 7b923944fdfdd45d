// RUN: quant-peft-opt %s --quant-peft-normalize --split-input-file --verify-diagnostics

func.func @branch_on_scalars(%flag: tensor<i1>, %a: f32, %b: f32) -> f32 {
  %condition = tensor.extract %flag[] : tensor<i1>
  // expected-error @+1 {{unsupported op 'scf.if'}}
  %y = scf.if %condition -> f32 {
    scf.yield %a : f32
  } else {
    scf.yield %b : f32
  }
  return %y : f32
}

// -----

func.func @steps_from_data(%count: tensor<index>, %x: tensor<f32>) -> tensor<f32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %n = tensor.extract %count[] : tensor<index>
  // expected-error @+1 {{'scf.for' has bounds that depend on data; write it as an 'scf.while'}}
  %y = scf.for %i = %zero to %n step %one iter_args(%state = %x) -> tensor<f32> {
    %next = arith.addf %state, %state : tensor<f32>
    scf.yield %next : tensor<f32>
  }
  return %y : tensor<f32>
}

// -----

func.func @shape_from_step(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %four = arith.constant 4 : index
  %y = scf.for %i = %zero to %four step %one iter_args(%state = %x) -> tensor<?xf32> {
    // expected-error @+1 {{'tensor.empty' has a shape that depends on data}}
    %next = tensor.empty(%i) : tensor<?xf32>
    scf.yield %next : tensor<?xf32>
  }
  return %y : tensor<?xf32>
}

// -----

func.func @wide_integers() -> tensor<2xi128> {
  // expected-error @+1 {{'tensor.empty' has the unsupported type 'tensor<2xi128>'}}
  %y = tensor.empty() : tensor<2xi128>
  return %y : tensor<2xi128>
}

// -----

func.func @unknown_axis(%x: tensor<?x?xf32>, %which: tensor<index>) -> tensor<?xf32> {
  %axis = tensor.extract %which[] : tensor<index>
  // expected-error @+1 {{'tensor.dim' needs a constant axis within the rank}}
  %n = tensor.dim %x, %axis : tensor<?x?xf32>
  %y = tensor.empty(%n) : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @scalar_loop(%x: tensor<4xf32>) -> tensor<f32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  // expected-error @+1 {{unsupported op 'scf.for'}}
  %last = scf.for %i = %c0 to %c1 step %c1 iter_args(%before = %zero) -> f32 {
    %element = tensor.extract %x[%i] : tensor<4xf32>
    scf.yield %element : f32
  }
  %y = tensor.splat %last : tensor<f32>
  return %y : tensor<f32>
}
