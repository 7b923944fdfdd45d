// RUN: quant-peft-opt %s --convert-quant-to-quant-peft | FileCheck %s

// The number of scales tells the extent of their axis.
// CHECK-LABEL: func @dynamic_axis
// CHECK:       linalg.generic {{.*}} : tensor<?x2xf32>, tensor<1x2xf32>, tensor<1x2xf32>)
// CHECK:       quant_peft.dequantize {{.*}} -> tensor<?x2xf32>
!columns = tensor<?x?x!quant.uniform<i8:f32:1, {0.5, 0.25}>>
func.func @dynamic_axis(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %q = quant.qcast %x : tensor<?x?xf32> to !columns
  %y = quant.dcast %q : !columns to tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
