// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --cse | FileCheck %s

// CHECK-LABEL: @assertion
// CHECK: cf.assert %{{.*}}, "b must be positive."
func.func @assertion(%x: tensor<?xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %holds = stablehlo.compare GT, %b, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
  stablehlo.custom_call @shape_assertion(%holds, %b) {error_message = "b (= {0}) must be positive."}
      : (tensor<i1>, tensor<i32>) -> ()
  return
}

// Only the axes that change are merged or split.
// CHECK-LABEL: @reshape
// CHECK: %[[ROWS:.*]] = tensor.dim %arg0
// CHECK: tensor.expand_shape %arg0 {{.}}[0], [1, 2]] output_shape [%[[ROWS]], 2, 3]
func.func @reshape(%x: tensor<?x6xf32>) -> tensor<?x2x3xf32> {
  %rest = stablehlo.constant dense<[2, 3]> : tensor<2xi32>
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x6xf32>) -> tensor<i32>
  %first = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
  %shape = stablehlo.concatenate %first, %rest, dim = 0 : (tensor<1xi32>, tensor<2xi32>) -> tensor<3xi32>
  %0 = stablehlo.dynamic_reshape %x, %shape : (tensor<?x6xf32>, tensor<3xi32>) -> tensor<?x2x3xf32>
  return %0 : tensor<?x2x3xf32>
}

// CHECK-LABEL: @slices_and_padding
// CHECK: tensor.extract_slice %arg0[0] [%{{.*}}] [1]
// CHECK: cf.assert %{{.*}} needs to remove no more than there is"
func.func @slices_and_padding(%x: tensor<?xf32>, %v: tensor<f32>) -> tensor<?xf32> {
  %zero = stablehlo.constant dense<0> : tensor<1xi32>
  %one = stablehlo.constant dense<1> : tensor<1xi32>
  %b = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?xf32>) -> tensor<i32>
  %shape = stablehlo.reshape %b : (tensor<i32>) -> tensor<1xi32>
  %limit = stablehlo.subtract %shape, %one : tensor<1xi32>
  %0 = stablehlo.real_dynamic_slice %x, %zero, %limit, %one
      : (tensor<?xf32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<?xf32>
  %1 = stablehlo.dynamic_pad %0, %v, %shape, %zero, %zero
      : (tensor<?xf32>, tensor<f32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> tensor<?xf32>
  return %1 : tensor<?xf32>
}

// A public function that is only a region is no entry.
// CHECK-NOT: @reducer
func.func @reducer(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.maximum %a, %b : tensor<f32>
  return %0 : tensor<f32>
}

// CHECK-LABEL: @window
// CHECK: arith.maximumf
func.func @window(%x: tensor<?xf32>, %v: tensor<f32>) -> tensor<?xf32> {
  %one = stablehlo.constant dense<1> : tensor<1xi32>
  %two = stablehlo.constant dense<2> : tensor<1xi32>
  %none = stablehlo.constant dense<0> : tensor<1x2xi32>
  %0 = stablehlo.custom_call @stablehlo.dynamic_reduce_window(%x, %v, %two, %two, %one, %one, %none)
      {called_computations = [@reducer]} : (tensor<?xf32>, tensor<f32>, tensor<1xi32>, tensor<1xi32>,
      tensor<1xi32>, tensor<1xi32>, tensor<1x2xi32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}
