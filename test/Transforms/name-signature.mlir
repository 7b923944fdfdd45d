// RUN: quant-peft-opt %s --quant-peft-name-signature --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @paths
// CHECK-SAME: %arg0: tensor<f32> {quant_peft.donated_to = 1 : i32, quant_peft.name = "cache/layer_1/v"}
// CHECK-SAME: %arg1: tensor<f32> {quant_peft.name = "model/layers/0/a.b"}
// CHECK-SAME: %arg2: tensor<f32> {quant_peft.name = "given"}
// CHECK-SAME: %arg3: tensor<f32> {quant_peft.name = "arg3"}
// CHECK-SAME: quant_peft.name = "output"
// CHECK-SAME: quant_peft.name = "cache/v"
func.func @paths(%v: tensor<f32> {tf.aliasing_output = 1 : i32} loc("cache['layer_1']['v']"),
                 %w: tensor<f32> loc("model.layers[0]['a.b']"),
                 %x: tensor<f32> {quant_peft.name = "given"} loc("ignored"),
                 %y: tensor<f32>)
    -> (tensor<f32> {jax.result_info = "result"}, tensor<f32> {jax.result_info = "result['cache']['v']"}) {
  return %x, %v : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @wrapper(%arg0: tensor<f32> {quant_peft.name = "tokens"})
// CHECK-SAME: quant_peft.name = "output0"
// CHECK-SAME: quant_peft.name = "output1"
func.func @wrapper(%x: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %0 = call @_wrapped_jax_export_main(%x) : (tensor<f32>) -> tensor<f32>
  return %0, %0 : tensor<f32>, tensor<f32>
}

// CHECK: private @_wrapped_jax_export_main(%arg0: tensor<f32>) -> tensor<f32>
func.func private @_wrapped_jax_export_main(%x: tensor<f32> loc("tokens")) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

// expected-error @+1 {{two arguments of 'main' are named 'a/b'}}
func.func @main(%x: tensor<f32> loc("a['b']"), %y: tensor<f32> loc("a.b")) {
  return
}

// -----

// expected-error @+1 {{two results of 'main' are named 'output'}}
func.func @main(%x: tensor<f32>) -> (tensor<f32>, tensor<f32> {jax.result_info = "result['output']"}) {
  return %x, %x : tensor<f32>, tensor<f32>
}

// -----

// expected-error @+1 {{the argument name '__metadata__' cannot stand in a safetensors file}}
func.func @main(%x: tensor<f32> loc("__metadata__")) {
  return
}
