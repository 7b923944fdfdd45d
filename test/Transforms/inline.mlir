// RUN: quant-peft-opt %s --quant-peft-inline --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK-NEXT: %[[A:.*]] = "stablehlo.negate"(%arg0)
// CHECK-NEXT: %[[B:.*]] = "stablehlo.negate"(%[[A]])
// CHECK-NEXT: return %[[B]]
// CHECK-NOT: func.func
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = call @outer(%x) : (tensor<f32>) -> tensor<f32>
  %1 = stablehlo.composite "my.negate" %0 {decomposition = @inner} : (tensor<f32>) -> tensor<f32>
  return %1 : tensor<f32>
}

func.func private @outer(%x: tensor<f32>) -> tensor<f32> {
  %0 = call @inner(%x) : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}

func.func private @inner(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.negate %x : tensor<f32>
  return %0 : tensor<f32>
}

// -----

// expected-error @+1 {{function 'ping' is recursive, which is not supported}}
func.func @ping() {
  call @pong() : () -> ()
  return
}

func.func private @pong() {
  call @ping() : () -> ()
  return
}

// -----

// expected-error @+1 {{function 'external' must have a body of one block}}
func.func private @external()

func.func @main() {
  call @external() : () -> ()
  return
}

// -----

func.func @main(%x: tensor<f32>) {
  // expected-error @+1 {{there is no function @missing of this type}}
  %0 = stablehlo.composite "my.op" %x {decomposition = @missing} : (tensor<f32>) -> tensor<f32>
  return
}
