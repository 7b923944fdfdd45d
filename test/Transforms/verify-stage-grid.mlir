// RUN: quant-peft-opt %s --quant-peft-import-pipeline --quant-peft-plan-pipeline=target=tiled \
// RUN:   | sed 's/tiled.copy_in %arg0/tiled.copy_in %own/; s/^ *%0 = tiled.grid/%own = tensor.empty() : tensor<8x128xf32> &/' \
// RUN:   | not quant-peft-opt --quant-peft-verify=stage=plan 2>&1 | FileCheck %s

// CHECK: error: a grid must copy from its kernel's arguments, and give its result
func.func @main(%x: tensor<8x128xf32>) -> tensor<8x128xf32> {
  %y = arith.negf %x : tensor<8x128xf32>
  return %y : tensor<8x128xf32>
}
