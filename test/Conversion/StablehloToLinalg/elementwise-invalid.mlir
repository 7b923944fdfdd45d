// The reader checks only syntax, so the conversion must refuse malformed ops.

// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --split-input-file --verify-diagnostics

func.func @no_result(%x: tensor<4xf32>) {
  // expected-error @+1 {{'stablehlo.negate' expected one result}}
  "stablehlo.negate"(%x) : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @arity(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 2 operands and one result}}
  %0 = stablehlo.add %x : tensor<4xf32>
  return
}

// -----

func.func @shape(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected operands of its result's shape}}
  %0 = stablehlo.negate %x : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @types(%x: tensor<f32>, %i: tensor<i32>) {
  // expected-error @+1 {{expected operands of one type}}
  %0 = stablehlo.add %x, %i : (tensor<f32>, tensor<i32>) -> tensor<f32>
  return
}

// -----

func.func @predicate(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected a boolean predicate}}
  %0 = stablehlo.select %x, %x, %x : tensor<4xf32>
  return
}

// -----

func.func @floats(%i: tensor<i32>) {
  // expected-error @+1 {{expected floats}}
  %0 = stablehlo.tanh %i : tensor<i32>
  return
}

// -----

func.func @integers(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected integers}}
  %0 = stablehlo.not %x : tensor<4xf32>
  return
}

// -----

func.func @direction(%x: tensor<f32>) {
  // expected-error @+1 {{expected a comparison direction}}
  %0 = stablehlo.compare NEAR, %x, %x : (tensor<f32>, tensor<f32>) -> tensor<i1>
  return
}

// -----

func.func @precision(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected at least one exponent bit}}
  %0 = stablehlo.reduce_precision %x, format = e0m7 : tensor<4xf32>
  return
}

// -----

func.func @result_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{gives 'tensor<4xf32>', but is declared to give 'tensor<4xf16>'}}
  %0 = stablehlo.negate %x : (tensor<4xf32>) -> tensor<4xf16>
  return
}
