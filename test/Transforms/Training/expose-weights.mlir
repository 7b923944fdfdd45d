// RUN: quant-peft-opt %s --quant-peft-expose-weights=weights=head | FileCheck %s
// RUN: not quant-peft-opt %s --quant-peft-expose-weights=weights=tail 2>&1 | FileCheck %s --check-prefix=ABSENT

// CHECK-LABEL: func @main(
// CHECK-SAME:    %[[HEAD:[a-z0-9]+]]: tensor<3x3xf32> {quant_peft.name = "weights/head"}
// CHECK:         quant_peft.weight "body"
// CHECK-NOT:     quant_peft.weight
// CHECK:         quant_peft.dense %{{.*}}, %[[HEAD]]

// ABSENT: 'tail' matches no float weight
!t = tensor<3x3xf32>
func.func @main(%x: !t) -> !t {
  %body = quant_peft.weight "body" : !t
  %head = quant_peft.weight "head" : !t
  %h = quant_peft.dense %x, %body : (!t, !t) -> !t
  %y = quant_peft.dense %h, %head : (!t, !t) -> !t
  return %y : !t
}
