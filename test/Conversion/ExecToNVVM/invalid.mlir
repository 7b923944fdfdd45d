// RUN: quant-peft-opt %s --quant-peft-generate-cuda-code --verify-diagnostics

// expected-error@+1 {{a kernel with 2 arguments and 400000 bytes of shared memory is too large for sm_80}}
func.func private @count(%x: tensor<8xi32>) -> tensor<1x100000xi32> {
  %true = arith.constant true
  %y = exec.histogram %x by 8 if %true : tensor<8xi32> -> tensor<1x100000xi32>
  return %y : tensor<1x100000xi32>
}
