// RUN: quant-peft-opt %s --quant-peft-inline --quant-peft-convert-stablehlo --quant-peft-raise | FileCheck %s

// CHECK-LABEL: @weight_on_the_right
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: %[[Y:.*]] = quant_peft.dense %arg0, %[[W]] at "MLP/Dense_0" :
// CHECK-NEXT: return %[[Y]]
func.func @weight_on_the_right(%x: tensor<3x4xf32>) -> tensor<3x2xf32> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32> loc("jit(f)/jit(main)/MLP/Dense_0/dot_general")
  return %y : tensor<3x2xf32>
}

// CHECK-LABEL: @weight_on_the_left
// CHECK: quant_peft.einsum "ab,cb->ca" %arg0, %{{.*}} -> tensor<2x3xf32>
func.func @weight_on_the_left(%x: tensor<3x4xf32>) -> tensor<2x3xf32> {
  %w = quant_peft.weight "w" : tensor<2x4xf32>
  %y = stablehlo.dot_general %w, %x, contracting_dims = [1] x [1] : (tensor<2x4xf32>, tensor<3x4xf32>) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @several_contracted_axes
// CHECK: quant_peft.einsum "abc,cbd->ad" %arg0
func.func @several_contracted_axes(%x: tensor<3x4x5xf32>) -> tensor<3x2xf32> {
  %w = quant_peft.weight "w" : tensor<5x4x2xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1, 2] x [1, 0] : (tensor<3x4x5xf32>, tensor<5x4x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// The transpose that puts the batch axis back becomes part of the equation.
// CHECK-LABEL: @batch_axes
// CHECK: %[[Y:.*]] = quant_peft.einsum "abc,bcd->abd" %arg0
// CHECK-NEXT: return %[[Y]]
func.func @batch_axes(%x: tensor<3x5x4xf32>) -> tensor<3x5x2xf32> {
  %w = quant_peft.weight "w" : tensor<5x4x2xf32>
  %0 = stablehlo.dot_general %x, %w, batching_dims = [1] x [0], contracting_dims = [2] x [1]
      : (tensor<3x5x4xf32>, tensor<5x4x2xf32>) -> tensor<5x3x2xf32>
  %y = stablehlo.transpose %0, dims = [1, 0, 2] : (tensor<5x3x2xf32>) -> tensor<3x5x2xf32>
  return %y : tensor<3x5x2xf32>
}

// CHECK-LABEL: @through_transpose
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: quant_peft.einsum "a,ba->b" %arg0, %[[W]]
func.func @through_transpose(%x: tensor<4xf32>) -> tensor<2xf32> {
  %w = quant_peft.weight "w" : tensor<2x4xf32>
  %t = stablehlo.transpose %w, dims = [1, 0] : (tensor<2x4xf32>) -> tensor<4x2xf32>
  %y = stablehlo.dot_general %x, %t, contracting_dims = [0] x [0] : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @through_convert
// CHECK: arith.truncf
// CHECK: %[[Y:.*]] = quant_peft.dense {{.*}} (tensor<4xbf16>, tensor<4x2xbf16>) -> tensor<2xbf16>
// CHECK-NEXT: return %[[Y]]
func.func @through_convert(%x: tensor<4xbf16>) -> tensor<2xbf16> {
  %w = quant_peft.weight "w" : tensor<4x2xf32>
  %c = stablehlo.convert %w : (tensor<4x2xf32>) -> tensor<4x2xbf16>
  %y = stablehlo.dot_general %x, %c, contracting_dims = [0] x [0] : (tensor<4xbf16>, tensor<4x2xbf16>) -> tensor<2xbf16>
  return %y : tensor<2xbf16>
}

// CHECK-LABEL: @through_slice_and_reshape
// CHECK: %[[SLICE:.*]] = tensor.extract_slice
// CHECK: %[[KERNEL:.*]] = tensor.collapse_shape %[[SLICE]]
// CHECK: quant_peft.dense %arg0, %[[KERNEL]]
func.func @through_slice_and_reshape(%x: tensor<4xf32>) -> tensor<2xf32> {
  %w = quant_peft.weight "w" : tensor<3x4x2xf32>
  %s = stablehlo.slice %w [1:2, 0:4, 0:2] : (tensor<3x4x2xf32>) -> tensor<1x4x2xf32>
  %r = stablehlo.reshape %s : (tensor<1x4x2xf32>) -> tensor<4x2xf32>
  %y = stablehlo.dot_general %x, %r, contracting_dims = [0] x [0] : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// Each call lends its path to the layer inside.
// CHECK-LABEL: @shared_through_calls
// CHECK-NEXT: %[[W:.*]] = quant_peft.weight
// CHECK-NEXT: %[[H:.*]] = quant_peft.dense %arg0, %[[W]] at "Block_0/Dense"
// CHECK-NEXT: quant_peft.dense %[[H]], %[[W]] at "Block_1/Dense"
func.func @shared_through_calls(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = quant_peft.weight "w" : tensor<4x4xf32>
  %h = call @block(%x, %w) : (tensor<4xf32>, tensor<4x4xf32>) -> tensor<4xf32> loc("jit(f)/Block_0/pjit")
  %y = call @block(%h, %w) : (tensor<4xf32>, tensor<4x4xf32>) -> tensor<4xf32> loc("jit(f)/Block_1/pjit")
  return %y : tensor<4xf32>
}

func.func private @block(%x: tensor<4xf32>, %w: tensor<4x4xf32>) -> tensor<4xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0]
      : (tensor<4xf32>, tensor<4x4xf32>) -> tensor<4xf32> loc("Dense/dot_general")
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @constant_kernel
// CHECK-NEXT: %[[W:.*]] = arith.constant
// CHECK-NEXT: quant_peft.dense %arg0, %[[W]]
func.func @constant_kernel(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = stablehlo.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<2xf32>, tensor<2x2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @already_quantized
// CHECK-NEXT: %[[CODES:.*]] = quant_peft.weight "kernel"
// CHECK-NEXT: %[[SCALE:.*]] = quant_peft.weight "scale"
// CHECK-NEXT: quant_peft.int_dense <int4> %arg0, %[[CODES]] scale %[[SCALE]] :
func.func @already_quantized(%x: tensor<4xf32>) -> tensor<2xf32> {
  %codes = quant_peft.weight "kernel" : tensor<4x2xi4>
  %scale = quant_peft.weight "scale" : tensor<1x2xf32>
  %c = stablehlo.convert %codes : (tensor<4x2xi4>) -> tensor<4x2xf32>
  %s = stablehlo.broadcast_in_dim %scale, dims = [0, 1] : (tensor<1x2xf32>) -> tensor<4x2xf32>
  %w = stablehlo.divide %c, %s : tensor<4x2xf32>
  %y = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}

// CHECK-LABEL: @already_quantized_and_transposed
// CHECK: quant_peft.int_einsum <int8:scale=bf16> "a,ba->b" {{.*}} tensor<2x4xi8>, tensor<2x1xbf16>)
func.func @already_quantized_and_transposed(%x: tensor<4xbf16>) -> tensor<2xbf16> {
  %codes = quant_peft.weight "kernel" : tensor<2x4xi8>
  %scale = quant_peft.weight "scale" : tensor<2xbf16>
  %c = stablehlo.convert %codes : (tensor<2x4xi8>) -> tensor<2x4xbf16>
  %s = stablehlo.broadcast_in_dim %scale, dims = [0] : (tensor<2xbf16>) -> tensor<2x4xbf16>
  %w = stablehlo.divide %c, %s : tensor<2x4xbf16>
  %t = stablehlo.transpose %w, dims = [1, 0] : (tensor<2x4xbf16>) -> tensor<4x2xbf16>
  %y = stablehlo.dot_general %x, %t, contracting_dims = [0] x [0] : (tensor<4xbf16>, tensor<4x2xbf16>) -> tensor<2xbf16>
  return %y : tensor<2xbf16>
}
