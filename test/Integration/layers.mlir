// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg \
// RUN:   | mlir-opt --convert-elementwise-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:       --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf \
// RUN:       --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%runner_utils \
// RUN:   | FileCheck %s

func.func private @printMemrefF32(tensor<*xf32>)

// CHECK: [19, 32, 45],
// CHECK-NEXT: [11, 22, 33]]
func.func @dense_with_dynamic_rows() {
  %rows = arith.constant dense<[[1.0, 2.0], [1.0, 0.0]]> : tensor<2x2xf32>
  %x = tensor.cast %rows : tensor<2x2xf32> to tensor<?x2xf32>
  %w = arith.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : tensor<2x3xf32>
  %b = arith.constant dense<[10.0, 20.0, 30.0]> : tensor<3xf32>
  %y = quant_peft.dense %x, %w bias %b : (tensor<?x2xf32>, tensor<2x3xf32>, tensor<3xf32>) -> tensor<?x3xf32>
  %y_any = tensor.cast %y : tensor<?x3xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// The bias follows its label, which here is not the last axis.
// CHECK: [17, 11],
// CHECK-NEXT: [30, 22]]
func.func @einsum() {
  %x = arith.constant dense<[[1.0, 2.0], [1.0, 0.0]]> : tensor<2x2xf32>
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %b = arith.constant dense<[10.0, 20.0]> : tensor<2xf32>
  %y = quant_peft.einsum "bi,im->mb" %x, %w bias %b : (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2xf32>) -> tensor<2x2xf32>
  %y_any = tensor.cast %y : tensor<2x2xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// A sum in f16 would stay at 2048.
// CHECK: [2050]
func.func @half_sums_in_single() {
  %x = arith.constant dense<[2048.0, 1.0, 1.0]> : tensor<3xf16>
  %w = arith.constant dense<1.0> : tensor<3x1xf16>
  %y = quant_peft.dense %x, %w : (tensor<3xf16>, tensor<3x1xf16>) -> tensor<1xf16>
  %y_f32 = arith.extf %y : tensor<1xf16> to tensor<1xf32>
  %y_any = tensor.cast %y_f32 : tensor<1xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// The groups have the steps 1 and 2, so no value is rounded.
// CHECK: [17]
func.func @int_dense() {
  %x = arith.constant dense<1.0> : tensor<6xf32>
  %w = arith.constant dense<[[7.0], [1.0], [-2.0], [3.0], [14.0], [-6.0]]> : tensor<6x1xf32>
  %codes, %scale = quant_peft.quantize <int4:group=4> %w along [0] : (tensor<6x1xf32>) -> (tensor<6x1xi4>, tensor<2x1xf32>)
  %y = quant_peft.int_dense <int4:group=4> %x, %codes scale %scale : (tensor<6xf32>, tensor<6x1xi4>, tensor<2x1xf32>) -> tensor<1xf32>
  %y_any = tensor.cast %y : tensor<1xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// (7 - 2 * 8) / 2 + 10, and (1 + 2 * 3) / 0.5 + 20.
// CHECK: [5.5, 34]
func.func @int_einsum() {
  %x = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %codes = arith.constant dense<[[7, -8], [1, 3]]> : tensor<2x2xi4>
  %scale = arith.constant dense<[[2.0], [0.5]]> : tensor<2x1xf32>
  %b = arith.constant dense<[10.0, 20.0]> : tensor<2xf32>
  %y = quant_peft.int_einsum <int4> "i,oi->o" %x, %codes scale %scale bias %b
      : (tensor<2xf32>, tensor<2x2xi4>, tensor<2x1xf32>, tensor<2xf32>) -> tensor<2xf32>
  %y_any = tensor.cast %y : tensor<2xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// The rows have the steps 1 and 2, and round to 127, 0, 3 and -254, 2, 0.
// CHECK: [130],
// CHECK-NEXT: [-252],
// CHECK-NEXT: [0]]
func.func @int8_activations() {
  %x = arith.constant dense<[[127.0, 0.4, 2.8], [-254.0, 2.8, 0.4], [0.0, 0.0, 0.0]]> : tensor<3x3xf32>
  %codes = arith.constant dense<1> : tensor<3x1xi8>
  %scale = arith.constant dense<1.0> : tensor<1x1xf32>
  %y = quant_peft.int_dense <int8> %x, %codes scale %scale int8_activations
      : (tensor<3x3xf32>, tensor<3x1xi8>, tensor<1x1xf32>) -> tensor<3x1xf32>
  %y_any = tensor.cast %y : tensor<3x1xf32> to tensor<*xf32>
  call @printMemrefF32(%y_any) : (tensor<*xf32>) -> ()
  return
}

// An id out of range reads the nearest row.
// CHECK: [3, 4],
// CHECK-NEXT: [1, 2],
// CHECK-NEXT: [5, 6]]
func.func @embed() {
  %table = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf32>
  %ids = arith.constant dense<[1, -1, 3]> : tensor<3xi32>
  %rows = quant_peft.embed %table[%ids] : (tensor<3x2xf32>, tensor<3xi32>) -> tensor<3x2xf32>
  %rows_any = tensor.cast %rows : tensor<3x2xf32> to tensor<*xf32>
  call @printMemrefF32(%rows_any) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  call @dense_with_dynamic_rows() : () -> ()
  call @einsum() : () -> ()
  call @half_sums_in_single() : () -> ()
  call @int_dense() : () -> ()
  call @int_einsum() : () -> ()
  call @int8_activations() : () -> ()
  call @embed() : () -> ()
  return
}
