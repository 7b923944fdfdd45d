// RUN: quant-peft-opt %s --quant-peft-grad=wrt=x | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-grad=wrt=x --quant-peft-pack-layers --cse | FileCheck %s --check-prefix=PACKED

// CHECK-LABEL: func @main(
// CHECK-LABEL: func @main_grad(
// CHECK-SAME:    %[[DY:[a-z0-9]+]]: tensor<8x48xf32> {quant_peft.name = "cotangents/y"}
// CHECK-SAME:    tensor<8x64xf32> {quant_peft.name = "gradients/x"}
// CHECK:         %[[Y:.*]] = quant_peft.int_dense
// CHECK:         %[[W:.*]] = quant_peft.dequantize
// CHECK:         %[[DX:.*]] = linalg.generic {{.*}} ins(%[[DY]], %[[W]] :
// CHECK:         return %[[Y]], %[[DX]]

// PACKED-LABEL: func @main_grad(
// PACKED:         %[[PANELS:.*]] = exec.pack
// PACKED:         exec.matmul %{{.*}}, %[[PANELS]]
// PACKED:         exec.matmul %{{.*}}, %[[PANELS]] {{.*}}transposed
func.func @main(%x: tensor<8x64xf32> {quant_peft.name = "x"}) -> (tensor<8x48xf32> {quant_peft.name = "y"}) {
  %w = quant_peft.weight "w" : tensor<64x48xf32>
  %codes, %scale = quant_peft.quantize <q4_0> %w along [0]
      : (tensor<64x48xf32>) -> (tensor<64x48xi4>, tensor<2x48xf16>)
  %y = quant_peft.int_dense <q4_0> %x, %codes scale %scale
      : (tensor<8x64xf32>, tensor<64x48xi4>, tensor<2x48xf16>) -> tensor<8x48xf32>
  return %y : tensor<8x48xf32>
}
