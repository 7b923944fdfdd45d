// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo | FileCheck %s --check-prefixes=CHECK,UNROLL
// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo=keep-long-loops | FileCheck %s --check-prefixes=CHECK,KEEP

// What the body hands on unchanged is no part of the state.
// CHECK-LABEL: @steps_from_data
// CHECK: scf.while (%[[I:.*]] = %arg0) : (tensor<i32>) -> tensor<i32>
// CHECK: scf.condition(%{{.*}}) %[[I]]
// CHECK: arith.subi
// CHECK: return %{{.*}}, %arg1
func.func @steps_from_data(%n: tensor<i32>, %step: tensor<i32>) -> (tensor<i32>, tensor<i32>) {
  %0:2 = stablehlo.while(%i = %n, %s = %step) : tensor<i32>, tensor<i32> cond {
    %more = stablehlo.compare GT, %i, %s : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.subtract %i, %s : tensor<i32>
    stablehlo.return %next, %s : tensor<i32>, tensor<i32>
  }
  return %0#0, %0#1 : tensor<i32>, tensor<i32>
}

// CHECK-LABEL: @long_loop
// UNROLL-COUNT-40: math.tanh
// UNROLL-NOT: math.tanh
// KEEP: %[[END:.*]] = arith.constant 40 : index
// KEEP: scf.for %{{.*}} to %[[END]]
// CHECK: return
func.func @long_loop(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %end = stablehlo.constant dense<40> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, tensor<4xf32> cond {
    %more = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.add %i, %one : tensor<i32>
    %z = stablehlo.tanh %y : tensor<4xf32>
    stablehlo.return %j, %z : tensor<i32>, tensor<4xf32>
  }
  return %0#1 : tensor<4xf32>
}

// CHECK-LABEL: @stacked_layers
// CHECK: tensor.extract_slice %{{.*}}[0, 0, 0] [1, 2, 2]
// CHECK: tensor.extract_slice %{{.*}}[39, 0, 0] [1, 2, 2]
func.func @stacked_layers(%x: tensor<1x2xf32>) -> tensor<1x2xf32> {
  %stack = stablehlo.constant dense<0.5> : tensor<40x2x2xf32>
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %end = stablehlo.constant dense<40> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, tensor<1x2xf32> cond {
    %more = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.add %i, %one : tensor<i32>
    %w = stablehlo.dynamic_slice %stack, %i, %zero, %zero, sizes = [1, 2, 2]
        : (tensor<40x2x2xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> tensor<1x2x2xf32>
    %z = stablehlo.dot_general %y, %w, batching_dims = [0] x [0], contracting_dims = [1] x [1]
        : (tensor<1x2xf32>, tensor<1x2x2xf32>) -> tensor<1x2xf32>
    stablehlo.return %j, %z : tensor<i32>, tensor<1x2xf32>
  }
  return %0#1 : tensor<1x2xf32>
}

// CHECK-LABEL: @cases
// CHECK: scf.if
// CHECK-NEXT: scf.yield %arg1
// CHECK: scf.if
// CHECK-NEXT: scf.yield %arg2
// CHECK: scf.yield %arg3
func.func @cases(%i: tensor<i32>, %a: tensor<f32>, %b: tensor<f32>, %c: tensor<f32>) -> tensor<f32> {
  %0 = "stablehlo.case"(%i) ({
    stablehlo.return %a : tensor<f32>
  }, {
    stablehlo.return %b : tensor<f32>
  }, {
    stablehlo.return %c : tensor<f32>
  }) : (tensor<i32>) -> tensor<f32>
  return %0 : tensor<f32>
}

// CHECK-LABEL: @known_branch
// CHECK-NOT: scf.if
// CHECK: return %arg1
func.func @known_branch(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %false = stablehlo.constant dense<false> : tensor<i1>
  %0 = "stablehlo.if"(%false) ({
    stablehlo.return %a : tensor<f32>
  }, {
    stablehlo.return %b : tensor<f32>
  }) : (tensor<i1>) -> tensor<f32>
  return %0 : tensor<f32>
}
