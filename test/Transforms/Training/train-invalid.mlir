// RUN: quant-peft-opt %s --quant-peft-train --split-input-file --verify-diagnostics

// expected-error @+1 {{the first result of 'main' must be a float loss, or logits with a static number of classes}}
func.func @main(%x: tensor<2xi32>) -> tensor<2xi32> {
  return %x : tensor<2xi32>
}

// -----

// expected-error @+1 {{the parameter 'weights/w' needs a static shape}}
func.func @main(%w: tensor<?xf32> {quant_peft.name = "weights/w"}, %x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{no gradient reaches any parameter}}
func.func @main(%a: tensor<f32> {quant_peft.name = "adapters/a"}) -> tensor<f32> {
  %y = linalg.copy {quant_peft.gradient = "stop"} ins(%a : tensor<f32>) outs(%a : tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
