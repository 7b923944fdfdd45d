// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg \
// RUN:   | mlir-opt --convert-elementwise-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:       --convert-linalg-to-loops --expand-strided-metadata --lower-affine --convert-scf-to-cf \
// RUN:       --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | mlir-runner --entry-point-result=void --shared-libs=%runner_utils \
// RUN:   | FileCheck %s

!key = tensor<!quant_peft.key<threefry>>

func.func private @printMemrefF32(tensor<*xf32>)
func.func private @printMemrefI32(tensor<*xi32>)

func.func @floats(%x: tensor<4xf32>) {
  %any = tensor.cast %x : tensor<4xf32> to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

func.func @words(%x: tensor<2xi32>) {
  %any = tensor.cast %x : tensor<2xi32> to tensor<*xi32>
  call @printMemrefI32(%any) : (tensor<*xi32>) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[1.875, -0.3, 0.5, -1.0]> : tensor<4xf32>

  // The scale is 1, and 0.3 lies nearest to 10 steps of 1/32.
  // CHECK: [1.875, -0.3125, 0.5, -1]
  %sfp8 = quant_peft.simulate_quant sfp8 %x along [0] : tensor<4xf32>
  call @floats(%sfp8) : (tensor<4xf32>) -> ()

  // The codes are 127 (saturated), -29, 51 and -99.
  // CHECK: [1.26, -0.3, 0.5, -1]
  %hundred = arith.constant 100.0 : f32
  %one = arith.constant 1.0 : f32
  %codes = quant_peft.affine_quantize %x scale %hundred offset %one : (tensor<4xf32>, f32, f32) -> tensor<4xi8>
  %restored = quant_peft.affine_dequantize %codes scale %hundred offset %one : (tensor<4xi8>, f32, f32) -> tensor<4xf32>
  call @floats(%restored) : (tensor<4xf32>) -> ()

  // CHECK: [1.575, -0.3, 2.875, -1]
  %indices = arith.constant dense<[2, 0, -2]> : tensor<3xi64>
  %scattered = quant_peft.scatter add %x into %x at %indices axis 0 wrap_negative : tensor<4xf32>, tensor<4xf32>, tensor<3xi64>
  call @floats(%scattered) : (tensor<4xf32>) -> ()

  // CHECK: [1.875, -0, 0, -1]
  %pruned, %threshold = quant_peft.prune magnitude %x ratio 0.5 : tensor<4xf32>
  call @floats(%pruned) : (tensor<4xf32>) -> ()

  // The first words of jax.random.key(42), as signed integers.
  // CHECK: [2098992034, -1375260455]
  // CHECK: [-1648100871, -1885421097]
  %seed = arith.constant dense<42> : tensor<i32>
  %key = quant_peft.key %seed : tensor<i32> -> !key
  quant_peft.set_seed %key : !key
  %first = quant_peft.stateful_bits : tensor<2xi32>
  %second = quant_peft.stateful_bits : tensor<2xi32>
  call @words(%first) : (tensor<2xi32>) -> ()
  call @words(%second) : (tensor<2xi32>) -> ()
  return
}
