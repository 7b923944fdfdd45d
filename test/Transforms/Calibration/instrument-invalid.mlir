// RUN: quant-peft-opt %s --quant-peft-instrument-inputs --verify-diagnostics

func.func @main(%x: tensor<1x4xf32>, %taken: i1) -> tensor<1x4xf32> {
  %w = quant_peft.weight "w" : tensor<4x4xf32>
  %y = scf.if %taken -> tensor<1x4xf32> {
    // expected-error @+1 {{calibration cannot observe a layer in a branch, or in a loop that is not unrolled}}
    %0 = quant_peft.dense %x, %w : (tensor<1x4xf32>, tensor<4x4xf32>) -> tensor<1x4xf32>
    scf.yield %0 : tensor<1x4xf32>
  } else {
    scf.yield %x : tensor<1x4xf32>
  }
  return %y : tensor<1x4xf32>
}
