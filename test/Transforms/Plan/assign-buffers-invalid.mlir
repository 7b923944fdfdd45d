// RUN: quant-peft-opt %s --quant-peft-assign-buffers --split-input-file --verify-diagnostics

// expected-error @+1 {{argument 0 is donated to result 1, which must exist, have its type and have no other donor}}
func.func @no_such_result(%x: tensor<f32> {quant_peft.donated_to = 1}) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{argument 0 is donated to result 0}}
func.func @other_type(%x: tensor<f32> {quant_peft.donated_to = 0}, %y: tensor<i32>) -> tensor<i32> {
  return %y : tensor<i32>
}

// -----

// expected-error @+1 {{argument 1 is donated to result 0}}
func.func @two_donors(%x: tensor<f32> {quant_peft.donated_to = 0}, %y: tensor<f32> {quant_peft.donated_to = 0}) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{'checks_data' has a shape or an assertion that depends on data, which is not supported}}
func.func @checks_data(%flag: tensor<i1>) {
  %0 = tensor.extract %flag[] : tensor<i1>
  cf.assert %0, "the flag must be set"
  return
}

// -----

// expected-error @+1 {{argument 0 is donated to "a", which is no result number}}
func.func @no_number(%x: tensor<f32> {quant_peft.donated_to = "a"}) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

func.func @unformed(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'math.exp' is in no kernel; run quant-peft-form-kernels first}}
  %y = math.exp %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
