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

// expected-error @+1 {{'sized_by_data' has a shape that depends on data, which is not supported}}
func.func @sized_by_data(%count: tensor<index>) -> tensor<?xf32> {
  %0 = tensor.extract %count[] : tensor<index>
  %1 = call @blank(%0) : (index) -> tensor<?xf32>
  return %1 : tensor<?xf32>
}

func.func private @blank(%size: index) -> tensor<?xf32> {
  %0 = tensor.empty(%size) : tensor<?xf32>
  return %0 : tensor<?xf32>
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
