// RUN: quant-peft-opt %s --quant-peft-plan-pipeline | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-plan-pipeline=target=cuda --quant-peft-generate-pipeline=target=cuda -o /dev/null
// RUN: not quant-peft-opt %s --quant-peft-plan-pipeline=target=tiled 2>&1 | FileCheck %s --check-prefix=TILED

// TILED: the tiled target cannot run 'scf.while' on tensors

// The state lives where the result goes, and is updated there.
// CHECK-LABEL: exec.entry @halve
// CHECK: ^bb0(%[[X:.*]]: !exec.buffer, %[[Y:.*]]: !exec.buffer):
// CHECK: exec.copy %[[X]] to %[[Y]]
// CHECK: scf.while
// CHECK-NEXT: exec.launch @{{.*}}(%[[Y]]) -> %[[FLAG:.*]]
// CHECK-NEXT: %[[MORE:.*]] = exec.read_flag %[[FLAG]]
// CHECK-NEXT: scf.condition(%[[MORE]])
// CHECK-NEXT: } do {
// CHECK-NEXT: exec.launch @{{.*}}(%[[Y]]) -> %[[Y]]
// CHECK-NEXT: scf.yield
func.func @halve(%x: tensor<f32>) -> tensor<f32> {
  %one = arith.constant 1.0 : f32
  %half = arith.constant dense<0.5> : tensor<f32>
  %y = scf.while (%state = %x) : (tensor<f32>) -> tensor<f32> {
    %value = tensor.extract %state[] : tensor<f32>
    %more = arith.cmpf ogt, %value, %one : f32
    scf.condition(%more) %state : tensor<f32>
  } do {
  ^bb0(%state: tensor<f32>):
    %next = arith.mulf %state, %half : tensor<f32>
    scf.yield %next : tensor<f32>
  }
  return %y : tensor<f32>
}

// Both are set aside before either is overwritten.
// CHECK-LABEL: exec.entry @swap
// CHECK: scf.for
// CHECK-NEXT: exec.copy %[[B:.*]] to %[[OLD_B:.*]] bytes
// CHECK-NEXT: exec.copy %[[A:.*]] to %[[OLD_A:.*]] bytes
// CHECK-NEXT: exec.copy %[[OLD_B]] to %[[A]] bytes
// CHECK-NEXT: exec.copy %[[OLD_A]] to %[[B]] bytes
func.func @swap(%x: tensor<4xf32>, %y: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %0:2 = scf.for %i = %zero to %three step %one iter_args(%a = %x, %b = %y) -> (tensor<4xf32>, tensor<4xf32>) {
    scf.yield %b, %a : tensor<4xf32>, tensor<4xf32>
  }
  return %0#0, %0#1 : tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: exec.entry @branch
// CHECK: cf.assert %{{.*}} needs results of one shape on all paths"
// CHECK: %[[TAKEN:.*]] = exec.read_flag
// CHECK: scf.if %[[TAKEN]] {
// CHECK-NEXT: exec.launch @{{.*}} -> %[[OUT:.*]] extents
// CHECK-NEXT: } else {
// CHECK-NEXT: exec.copy %{{.*}} to %[[OUT]]
func.func @branch(%flag: tensor<i1>, %a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %condition = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %condition -> tensor<?xf32> {
    %negated = arith.negf %a : tensor<?xf32>
    scf.yield %negated : tensor<?xf32>
  } else {
    scf.yield %b : tensor<?xf32>
  }
  return %y : tensor<?xf32>
}

// CHECK-LABEL: exec.entry @stack
// CHECK: exec.launch @[[KERNEL:[a-z_0-9]+]]({{.*}} extents
// CHECK: exec.launch beside @[[KERNEL]]({{.*}} extents
func.func @stack(%stack: tensor<8x4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = tensor.extract_slice %stack[2, 0] [1, 4] [1, 1] : tensor<8x4xf32> to tensor<4xf32>
  %1 = tensor.extract_slice %stack[3, 0] [1, 4] [1, 1] : tensor<8x4xf32> to tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}
