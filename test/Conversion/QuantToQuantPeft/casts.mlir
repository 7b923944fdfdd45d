// RUN: quant-peft-opt %s --convert-quant-to-quant-peft | FileCheck %s --check-prefix=IR --implicit-check-not=!quant.
// RUN: quant-peft-opt %s --convert-quant-to-quant-peft --quant-peft-raise | FileCheck %s --check-prefix=LAYER
// RUN: quant-peft-opt %s --convert-quant-to-quant-peft --quant-peft-raise --convert-quant-peft-to-linalg \
// RUN:   | %bufferize | %run_buffers | FileCheck %s

!matrix = tensor<2x4xf32>
!whole = tensor<2x4x!quant.uniform<i8<-5:127>:f32, 0.5>>
!shifted = tensor<2x4x!quant.uniform<u8:f32, 1.0:3>>
!rows = tensor<2x4x!quant.uniform<i4:f32:0, {0.25, 4.0}>>
!blocks = tensor<2x4x!quant.uniform<i8:f32:{0:1, 1:2}, {{1.0, 2.0}, {4.0, 8.0}}>>

func.func private @printMemrefF32(tensor<*xf32>)

func.func @print(%y: !matrix) {
  %any = tensor.cast %y : !matrix to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

// IR-LABEL: func @restore(%arg0: tensor<2x4xi4>)
// IR:         arith.constant dense<{{\[}}[2.500000e-01], [4.000000e+00]]>
// IR:         quant_peft.dequantize <int4:step=f32> %arg0
func.func @restore(%codes: !rows) {
  %y = quant.dcast %codes : !rows to !matrix
  call @print(%y) : (!matrix) -> ()
  return
}

// IR-LABEL: func @cases
// IR:         quant_peft.dequantize <int8:group=2:step=f32> {{.*}} along [1]
func.func @cases(%x: !matrix) {
  // CHECK: [1, 2.5, -2.5, 0]
  // CHECK: [9, -2.5, 19, 63.5]
  %whole = quant.qcast %x : !matrix to !whole
  %a = quant.dcast %whole : !whole to !matrix
  call @print(%a) : (!matrix) -> ()

  // CHECK: [1, 1.75, -2, 0]
  // CHECK: [8, -12, 20, 28]
  %rows = quant.qcast %x : !matrix to !rows
  call @restore(%rows) : (!rows) -> ()

  // CHECK: [1, 3, -4, 0]
  // CHECK: [8, -12, 16, 104]
  %blocks = quant.qcast %x : !matrix to !blocks
  %b = quant.dcast %blocks : !blocks to !matrix
  call @print(%b) : (!matrix) -> ()

  // CHECK: [1, 3, -3, 0]
  // CHECK: [9, -3, 19, 101]
  %shifted = quant.qcast %x : !matrix to !shifted
  %c = quant.dcast %shifted : !shifted to !matrix
  call @print(%c) : (!matrix) -> ()
  return
}

// LAYER-LABEL: func @layer
// LAYER:         quant_peft.int_dense <int8:step=f32>
// CHECK: [2.5, 4, 5.5, 7]
func.func @layer(%x: tensor<2x2xf32>) {
  %stored = arith.constant dense<[[1, 2, 3, 4], [2, 3, 4, 5]]> : tensor<2x4xi8>
  %codes = quant.scast %stored : tensor<2x4xi8> to !whole
  %w = quant.dcast %codes : !whole to !matrix
  %zero = arith.constant dense<0.0> : !matrix
  %y = linalg.matmul ins(%x, %w : tensor<2x2xf32>, !matrix) outs(%zero : !matrix) -> !matrix
  call @print(%y) : (!matrix) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[[0.9, 2.6, -3.1, 0.1], [9.0, -11.0, 19.0, 101.0]]> : !matrix
  call @cases(%x) : (!matrix) -> ()
  %rows = arith.constant dense<[[1.0, 2.0], [1.0, 2.0]]> : tensor<2x2xf32>
  call @layer(%rows) : (tensor<2x2xf32>) -> ()
  return
}
