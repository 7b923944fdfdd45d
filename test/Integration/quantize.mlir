// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg \
// RUN:   | mlir-opt --convert-elementwise-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:       --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf \
// RUN:       --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%runner_utils \
// RUN:   | FileCheck %s

func.func private @printMemrefF32(tensor<*xf32>)

// The scales are 7 / max|w|, and 1 for the column of zeros.
// CHECK: [0, 7, -7],
// CHECK-NEXT: [0, -3, 2]]
// CHECK: [1, 3.5, 0.875]]
func.func @columns() {
  %w = arith.constant dense<[[0.0, 2.0, -8.0], [0.0, -0.8, 2.0]]> : tensor<2x3xf32>
  %codes, %scale = quant_peft.quantize <int4> %w along [0] : (tensor<2x3xf32>) -> (tensor<2x3xi4>, tensor<1x3xf32>)
  %codes_f32 = arith.sitofp %codes : tensor<2x3xi4> to tensor<2x3xf32>
  %codes_any = tensor.cast %codes_f32 : tensor<2x3xf32> to tensor<*xf32>
  call @printMemrefF32(%codes_any) : (tensor<*xf32>) -> ()
  %scale_any = tensor.cast %scale : tensor<1x3xf32> to tensor<*xf32>
  call @printMemrefF32(%scale_any) : (tensor<*xf32>) -> ()
  return
}

// Ties go to even, infinities and 1e30 saturate, and NaN gives 0.
// CHECK: [0, 2, 2, 0, -2, 7, -8, 7, 0]
func.func @given_scale() {
  %w = arith.constant dense<[0.5, 1.5, 2.5, -0.5, -2.5, 0x7F800000, 0xFF800000, 1.0e30, 0x7FC00000]> : tensor<9xf32>
  %one = arith.constant dense<1.0> : tensor<1xf32>
  %codes, %scale = quant_peft.quantize <int4> %w scale %one : (tensor<9xf32>, tensor<1xf32>) -> (tensor<9xi4>, tensor<1xf32>)
  %codes_f32 = arith.sitofp %codes : tensor<9xi4> to tensor<9xf32>
  %codes_any = tensor.cast %codes_f32 : tensor<9xf32> to tensor<*xf32>
  call @printMemrefF32(%codes_any) : (tensor<*xf32>) -> ()
  return
}

// The scale is 63.5, so 1 is a tie.
// CHECK: [-127, 64, 32]
func.func @int8() {
  %w = arith.constant dense<[-2.0, 1.0, 0.5]> : tensor<3xf32>
  %codes, %scale = quant_peft.quantize <int8> %w along [0] : (tensor<3xf32>) -> (tensor<3xi8>, tensor<1xf32>)
  %codes_f32 = arith.sitofp %codes : tensor<3xi8> to tensor<3xf32>
  %codes_any = tensor.cast %codes_f32 : tensor<3xf32> to tensor<*xf32>
  call @printMemrefF32(%codes_any) : (tensor<*xf32>) -> ()
  return
}

// CHECK: [7, 1, -2, 3, 7, -3]
// CHECK: [1, 0.5]
func.func @short_last_group() {
  %w = arith.constant dense<[7.0, 1.0, -2.0, 3.0, 14.0, -6.0]> : tensor<6xf32>
  %codes, %scale = quant_peft.quantize <int4:group=4> %w along [0] : (tensor<6xf32>) -> (tensor<6xi4>, tensor<2xf32>)
  %codes_f32 = arith.sitofp %codes : tensor<6xi4> to tensor<6xf32>
  %codes_any = tensor.cast %codes_f32 : tensor<6xf32> to tensor<*xf32>
  call @printMemrefF32(%codes_any) : (tensor<*xf32>) -> ()
  %scale_any = tensor.cast %scale : tensor<2xf32> to tensor<*xf32>
  call @printMemrefF32(%scale_any) : (tensor<*xf32>) -> ()
  return
}

// The first extreme, 16, gives d = -2. Then -16 saturates, and ties go up.
// CHECK: [-8, 7, 1, 0, 3, -2]
// CHECK: [16, -14, -2, -0, -6, 4]
func.func @q4_0() {
  %w = arith.constant dense<[16.0, -16.0, -1.0, 1.0, -5.0, 5.0]> : tensor<6xf32>
  %codes, %scale = quant_peft.quantize <q4_0> %w along [0] : (tensor<6xf32>) -> (tensor<6xi4>, tensor<1xf16>)
  %codes_f32 = arith.sitofp %codes : tensor<6xi4> to tensor<6xf32>
  %codes_any = tensor.cast %codes_f32 : tensor<6xf32> to tensor<*xf32>
  call @printMemrefF32(%codes_any) : (tensor<*xf32>) -> ()
  %values = quant_peft.dequantize <q4_0> %codes, %scale along [0] : (tensor<6xi4>, tensor<1xf16>) -> tensor<6xf32>
  %values_any = tensor.cast %values : tensor<6xf32> to tensor<*xf32>
  call @printMemrefF32(%values_any) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  call @columns() : () -> ()
  call @given_scale() : () -> ()
  call @int8() : () -> ()
  call @short_last_group() : () -> ()
  call @q4_0() : () -> ()
  return
}
