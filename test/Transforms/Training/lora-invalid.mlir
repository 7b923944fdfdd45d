// RUN: quant-peft-opt %s --quant-peft-lora --split-input-file --verify-diagnostics

func.func @dynamic(%x: tensor<2x?xf32>, %w: tensor<?x4xf32>) -> tensor<2x4xf32> {
  // expected-error @+1 {{the adapter of 'L' needs a static kernel that is contracted in one way}}
  %y = quant_peft.dense %x, %w at "L" : (tensor<2x?xf32>, tensor<?x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// expected-error @+1 {{'taken' already uses the name 'adapters/L/lora/a'}}
func.func @taken(%x: tensor<2x2xf32> {quant_peft.name = "adapters/L/lora/a"}) -> tensor<2x2xf32> {
  %y = quant_peft.dense %x, %x at "L" : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}
