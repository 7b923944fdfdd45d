// RUN: quant-peft-opt %s --quant-peft-verify=stage=plan --split-input-file --verify-diagnostics

// expected-error @+1 {{'func.func' must not remain after planning}}
func.func @unplanned() {
  return
}

// -----

func.func private @kernel() -> tensor<f32> {
  // expected-error @+1 {{'quant_peft.weight' must not remain after planning}}
  %0 = quant_peft.weight "w" : tensor<f32>
  return %0 : tensor<f32>
}

// -----

exec.entry @main () -> () attributes {input_attrs = [], result_attrs = []} sizes {
  %0 = arith.constant 0 : index
  exec.yield %0 : index
} body {
  // expected-error @+1 {{'arith.constant' must not remain after planning}}
  %0 = arith.constant dense<0.0> : tensor<f32>
  exec.yield
}

// -----

// expected-error @+1 {{kernel 'external' must have one block and return one tensor}}
func.func private @external(tensor<4xf32>) -> tensor<4xf32>
