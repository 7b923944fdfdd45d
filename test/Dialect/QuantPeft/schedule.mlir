// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: quant_peft.schedule %arg0 {restart = 200 : i64, warmup = 10 : i64} : tensor<i32> -> tensor<f64>
func.func @schedule(%step: tensor<i32>) -> tensor<f64> {
  %share = quant_peft.schedule %step {warmup = 10, restart = 200} : tensor<i32> -> tensor<f64>
  return %share : tensor<f64>
}

// -----

func.func @floor(%step: tensor<i32>) {
  // expected-error @+1 {{has the restart_floor 2.000000e+00, expected 0 to 1}}
  %share = quant_peft.schedule %step {restart_floor = 2.0} : tensor<i32> -> tensor<f64>
  return
}
