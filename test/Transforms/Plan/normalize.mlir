// RUN: quant-peft-opt %s --quant-peft-normalize | FileCheck %s

// CHECK-LABEL: @elementwise
// CHECK: linalg.generic
// CHECK: math.exp %{{.*}} : f32
func.func @elementwise(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = math.exp %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @pad
// CHECK: %[[FILLED:.*]] = linalg.fill
// CHECK: tensor.insert_slice %arg0 into %[[FILLED]][1] [4] [1]
func.func @pad(%x: tensor<4xf32>) -> tensor<7xf32> {
  %zero = arith.constant 0.0 : f32
  %y = tensor.pad %x low[1] high[2] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<4xf32> to tensor<7xf32>
  return %y : tensor<7xf32>
}

// CHECK-LABEL: @generate
// CHECK: linalg.index 0
// CHECK: arith.muli
func.func @generate() -> tensor<4xindex> {
  %y = tensor.generate {
  ^bb0(%i: index):
    %0 = affine.apply affine_map<(i) -> (3 * i)>(%i)
    tensor.yield %0 : index
  } : tensor<4xindex>
  return %y : tensor<4xindex>
}

// CHECK-LABEL: @insert
// CHECK: tensor.insert_slice %{{.*}} into %arg0[2] [1] [1]
func.func @insert(%x: tensor<4xf32>) -> tensor<4xf32> {
  %two = arith.constant 2 : index
  %one = arith.constant 1.0 : f32
  %y = tensor.insert %one into %x[%two] : tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @softmax
// CHECK: arith.max
// CHECK: math.exp
// CHECK: arith.divf
func.func @softmax(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %empty = tensor.empty() : tensor<2x4xf32>
  %y = linalg.softmax dimension(1) ins(%x : tensor<2x4xf32>) outs(%empty : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// CHECK-LABEL: @transpose_moves_nothing
// CHECK-NOT: linalg
// CHECK: tensor.expand_shape
func.func @transpose_moves_nothing(%x: tensor<1x4xf32>) -> tensor<4x1xf32> {
  %empty = tensor.empty() : tensor<4x1xf32>
  %y = linalg.transpose ins(%x : tensor<1x4xf32>) outs(%empty : tensor<4x1xf32>) permutation = [1, 0]
  return %y : tensor<4x1xf32>
}

// CHECK-LABEL: @extents_agree
// CHECK: cf.assert %{{.*}}, "'linalg.generic' at {{.*}}normalize.mlir:[[@LINE+2]] needs operands whose extents agree"
func.func @extents_agree(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.addf %a, %b : tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: @assumptions
// CHECK: "'tensor.cast' {{.*}} needs the extent that it expects"
// CHECK: "'tensor.extract_slice' {{.*}} needs a slice that is in bounds"
// CHECK: "'tensor.expand_shape' {{.*}} needs an extent that it can split"
// CHECK: "'tensor.concat' {{.*}} needs operands that fill its result"
// CHECK: "'tensor.insert_slice' {{.*}} needs an update of the slice's size"
func.func @assumptions(%x: tensor<?xf32>)
    -> (tensor<4xf32>, tensor<2xf32>, tensor<?x2xf32>, tensor<8xf32>, tensor<8xf32>) {
  %n = arith.constant 2 : index
  %0 = tensor.cast %x : tensor<?xf32> to tensor<4xf32>
  %1 = tensor.extract_slice %x[1] [2] [1] : tensor<?xf32> to tensor<2xf32>
  %2 = tensor.expand_shape %x [[0, 1]] output_shape [%n, 2] : tensor<?xf32> into tensor<?x2xf32>
  %3 = tensor.concat dim(0) %x, %x : (tensor<?xf32>, tensor<?xf32>) -> tensor<8xf32>
  %4 = tensor.insert_slice %x into %3[0] [%n] [1] : tensor<?xf32> into tensor<8xf32>
  return %0, %1, %2, %3, %4 : tensor<4xf32>, tensor<2xf32>, tensor<?x2xf32>, tensor<8xf32>, tensor<8xf32>
}

// The reshape that keeps a reduced axis moves behind the arithmetic, which can then fuse.
// CHECK-LABEL: @keeps_axis
// CHECK: linalg.reduce
// CHECK: arith.divf
// CHECK: %[[KEPT:.*]] = tensor.expand_shape
// CHECK: return %[[KEPT]]
func.func @keeps_axis(%x: tensor<4x8xf32>, %zeros: tensor<4xf32>) -> tensor<4x1xf32> {
  %eight = arith.constant dense<8.0> : tensor<4x1xf32>
  %sums = linalg.reduce {arith.addf} ins(%x : tensor<4x8xf32>) outs(%zeros : tensor<4xf32>) dimensions = [1]
  %kept = tensor.expand_shape %sums [[0, 1]] output_shape [4, 1] : tensor<4xf32> into tensor<4x1xf32>
  %mean = arith.divf %kept, %eight : tensor<4x1xf32>
  return %mean : tensor<4x1xf32>
}
