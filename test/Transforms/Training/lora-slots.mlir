// RUN: quant-peft-opt %s --quant-peft-lora="rank=2 slots" --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func @main
// CHECK-SAME:    tensor<?xi32> {quant_peft.name = "adapters/slots"}
// CHECK-SAME:    tensor<?x4x2xf32> {quant_peft.name = "adapters/L/lora/a"}
// CHECK-SAME:    tensor<?x2x3xf32> {quant_peft.name = "adapters/L/lora/b"}
// CHECK:         slots that the factors have
// CHECK:         equally many slots in all factors
// CHECK:         an adapter's slot for each row
func.func @main(%x: tensor<?x?x4xf32>) -> tensor<?x?x3xf32> {
  %w = quant_peft.weight "L/w" : tensor<4x3xf32>
  %y = quant_peft.dense %x, %w at "L" : (tensor<?x?x4xf32>, tensor<4x3xf32>) -> tensor<?x?x3xf32>
  return %y : tensor<?x?x3xf32>
}

// -----

func.func @experts(%x: tensor<5x4xf32>, %chosen: tensor<5xi32>) -> tensor<5x3xf32> {
  %w = quant_peft.weight "E/w" : tensor<8x4x3xf32>
  // expected-error @+1 {{'E' cannot have an adapter for each row, since it is no dense layer}}
  %y = quant_peft.experts %x, %w[%chosen] at "E"
      : (tensor<5x4xf32>, tensor<8x4x3xf32>, tensor<5xi32>) -> tensor<5x3xf32>
  return %y : tensor<5x3xf32>
}
