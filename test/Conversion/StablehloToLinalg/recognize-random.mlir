// RUN: quant-peft-opt %models/lora_train_step/model.mlir --quant-peft-import-pipeline | FileCheck %s --check-prefix=MODEL
// RUN: quant-peft-opt %s --quant-peft-recognize-random | FileCheck %s

// MODEL-DAG: quant_peft.bits
// MODEL-DAG: quant_peft.threefry2x32

// The name alone proves nothing.
func.func private @threefry2x32(%a: tensor<ui32>, %b: tensor<ui32>, %c: tensor<ui32>, %d: tensor<ui32>)
    -> (tensor<ui32>, tensor<ui32>) {
  %0 = stablehlo.xor %a, %c : tensor<ui32>
  return %0, %d : tensor<ui32>, tensor<ui32>
}

// CHECK-LABEL: @main
// CHECK-NEXT: call @threefry2x32
func.func @main(%x: tensor<ui32>) -> tensor<ui32> {
  %0:2 = call @threefry2x32(%x, %x, %x, %x)
      : (tensor<ui32>, tensor<ui32>, tensor<ui32>, tensor<ui32>) -> (tensor<ui32>, tensor<ui32>)
  return %0#0 : tensor<ui32>
}
