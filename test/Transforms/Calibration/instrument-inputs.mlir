// RUN: quant-peft-opt %s --quant-peft-instrument-inputs='scheme=int4 memory=1' | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-instrument-inputs='scheme=int4 rules=c=none' \
// RUN:   | FileCheck %s --check-prefix=WHOLE

// Layers with one input share its moments, and a stage ends before its last layer.
// CHECK-LABEL: func @stage0
// CHECK-SAME:  tensor<4x4xf32> {quant_peft.layers = array<i64: 0, 1>, quant_peft.name = "moments/2"}
// CHECK-SAME:  tensor<f32> {quant_peft.name = "rows/2"}
// CHECK-SAME:  tensor<3x8xf32> {quant_peft.name = "carried/1"}
// CHECK:       quant_peft.weight "a"
// CHECK-NOT:   quant_peft.weight

// CHECK-LABEL: func @stage1
// CHECK-SAME:  quant_peft.layers = array<i64: 2>
// CHECK-SAME:  tensor<3x8xf32> {quant_peft.name = "carried/0"}
// CHECK-NEXT:  quant_peft.weight "b"

// CHECK-LABEL: func @stage2(%{{.*}}: tensor<3x8xf32> {quant_peft.name = "carried/0"})
// CHECK-NEXT:  quant_peft.weight "c"
// CHECK-NOT:   quant_peft.weight
// CHECK-NOT:   func

// WHOLE:      func @stage0
// WHOLE-SAME: array<i64: 0, 1>
// WHOLE-NOT:  array<i64: 2>
// WHOLE-SAME: array<i64: 3>
// WHOLE-NOT:  func
func.func @main(%x: tensor<3x4xf32> {quant_peft.name = "x"}) -> tensor<3x2xf32> {
  %a = quant_peft.weight "a" : tensor<4x8xf32>
  %b = quant_peft.weight "b" : tensor<4x8xf32>
  %c = quant_peft.weight "c" : tensor<8x8xf32>
  %d = quant_peft.weight "d" : tensor<8x2xf32>
  %0 = quant_peft.dense %x, %a : (tensor<3x4xf32>, tensor<4x8xf32>) -> tensor<3x8xf32>
  %1 = quant_peft.dense %x, %b : (tensor<3x4xf32>, tensor<4x8xf32>) -> tensor<3x8xf32>
  %2 = linalg.mul ins(%0, %1 : tensor<3x8xf32>, tensor<3x8xf32>) outs(%0 : tensor<3x8xf32>) -> tensor<3x8xf32>
  %3 = quant_peft.dense %2, %c : (tensor<3x8xf32>, tensor<8x8xf32>) -> tensor<3x8xf32>
  %4 = quant_peft.dense %3, %d : (tensor<3x8xf32>, tensor<8x2xf32>) -> tensor<3x2xf32>
  return %4 : tensor<3x2xf32>
}
