// RUN: quant-peft-opt %s --quant-peft-plan-pipeline | FileCheck %s

// The arena holds the tiles: 64 floats, or 256 bytes, for each row.
// CHECK-LABEL: exec.entry @dense (tensor<?x64xf32>) -> tensor<?x16xf32>
// CHECK-NEXT: ^bb0(%[[ROWS:.*]]: index):
// CHECK: arith.muli %[[ROWS]], %c256
// CHECK: exec.yield %{{.*}}, %[[ROWS]] : index, index
// CHECK: ^bb0(%[[ROWS:.*]]: index, %[[X:.*]]: !exec.buffer, %[[Y:.*]]: !exec.buffer):
// CHECK: exec.launch @{{.*}}(%[[X]]) -> %{{.*}} extents[%[[ROWS]]
// CHECK: exec.launch @{{.*}} -> %[[Y]] extents[%[[ROWS]]
func.func @dense(%x: tensor<?x64xf32>) -> tensor<?x16xf32> {
  %w = quant_peft.weight "w" : tensor<64x16xf32>
  %y = quant_peft.dense %x, %w : (tensor<?x64xf32>, tensor<64x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// CHECK-LABEL: exec.entry @concat
// CHECK: %[[TOTAL:.*]] = arith.addi %arg0, %arg1
// CHECK: exec.yield %{{.*}}, %[[TOTAL]]
func.func @concat(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %y = tensor.concat dim(0) %a, %b : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: exec.entry @donated
// CHECK: %[[SAME:.*]] = arith.cmpi eq, %arg0, %arg1
// CHECK: cf.assert %[[SAME]], "a donated input needs the shape of its result"
// CHECK: } body {
func.func @donated(%a: tensor<?xf32> {quant_peft.donated_to = 0}, %b: tensor<?xf32>) -> tensor<?xf32> {
  return %b : tensor<?xf32>
}
