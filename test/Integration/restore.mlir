// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg \
// RUN:   | mlir-opt --convert-elementwise-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:       --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf \
// RUN:       --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%runner_utils \
// RUN:   | FileCheck %s

func.func private @printMemrefF32(tensor<*xf32>)

// CHECK: [-4, 3.5],
// CHECK-NEXT: [4, -12]]
func.func @dequantize_rows() {
  %codes = arith.constant dense<[[-8, 7], [1, -3]]> : tensor<2x2xi8>
  %scale = arith.constant dense<[[2.0], [0.25]]> : tensor<2x1xf32>
  %w = quant_peft.dequantize <int8> %codes, %scale : (tensor<2x2xi8>, tensor<2x1xf32>) -> tensor<2x2xf32>
  %w_any = tensor.cast %w : tensor<2x2xf32> to tensor<*xf32>
  call @printMemrefF32(%w_any) : (tensor<*xf32>) -> ()
  return
}

// Groups run over both axes in row-major order.
// CHECK: [4, 4, 2],
// CHECK-NEXT: [2, 1, 1]]
func.func @dequantize_groups() {
  %codes = arith.constant dense<4> : tensor<2x3xi8>
  %scale = arith.constant dense<[[1.0, 2.0, 4.0]]> : tensor<1x3xf32>
  %w = quant_peft.dequantize <int8:group=2> %codes, %scale along [0, 1] : (tensor<2x3xi8>, tensor<1x3xf32>) -> tensor<2x3xf32>
  %w_any = tensor.cast %w : tensor<2x3xf32> to tensor<*xf32>
  call @printMemrefF32(%w_any) : (tensor<*xf32>) -> ()
  return
}

// Zeros come out positive, and a NaN or an infinity spoils only its own row.
// CHECK: [14, 4, 0],
// CHECK-NEXT: [0, 0, 0],
// CHECK-NEXT: [{{-?nan, -?nan, -?nan}}],
// CHECK-NEXT: [{{-?nan, -?nan, -?nan}}]]
func.func @simulate() {
  %w = arith.constant dense<[[14.0, 4.8, -0.5], [0.0, -0.0, 0.0], [1.0, 0x7FC00000, 2.0], [1.0, 0x7F800000, 2.0]]> : tensor<4x3xf32>
  %fake = quant_peft.simulate_quant <int4> %w along [1] : tensor<4x3xf32>
  %fake_any = tensor.cast %fake : tensor<4x3xf32> to tensor<*xf32>
  call @printMemrefF32(%fake_any) : (tensor<*xf32>) -> ()
  return
}

// d is -2, so the code 0 would restore as -0.
// CHECK: [16, -14, 0, 4]
func.func @simulate_q4_0() {
  %w = arith.constant dense<[16.0, -16.0, 1.0, 5.0]> : tensor<4xf32>
  %fake = quant_peft.simulate_quant <q4_0> %w along [0] : tensor<4xf32>
  %fake_any = tensor.cast %fake : tensor<4xf32> to tensor<*xf32>
  call @printMemrefF32(%fake_any) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  call @dequantize_rows() : () -> ()
  call @dequantize_groups() : () -> ()
  call @simulate() : () -> ()
  call @simulate_q4_0() : () -> ()
  return
}
