// RUN: quant-peft-opt %s --quant-peft-normalize --split-input-file --verify-diagnostics

func.func @branch(%flag: tensor<i1>, %a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %condition = tensor.extract %flag[] : tensor<i1>
  // expected-error @+1 {{unsupported op 'scf.if'}}
  %y = scf.if %condition -> tensor<f32> {
    scf.yield %a : tensor<f32>
  } else {
    scf.yield %b : tensor<f32>
  }
  return %y : tensor<f32>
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
