// RUN: quant-peft-opt %s --quant-peft-lora=dora --verify-diagnostics

func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
  // expected-error @+1 {{DoRA on 'L' needs stored weights in their own order, without batch axes or experts}}
  %y = quant_peft.dense %x, %x at "L" : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}
