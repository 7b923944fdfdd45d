// RUN: quant-peft-opt %s --quant-peft-grad="wrt=.* pullback" | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-grad="wrt=.* pullback" --quant-peft-plan-pipeline \
// RUN:   | FileCheck %s --check-prefix=PLAN --implicit-check-not=100x100

// A pullback returns nothing but gradients.
// CHECK-LABEL: func @main_grad(
// CHECK-SAME:    %[[DY:[a-z0-9]+]]: tensor<100x8xf32> {quant_peft.name = "cotangents/y"}
// CHECK-SAME:    -> (tensor<100x8xf32> {quant_peft.name = "gradients/q"}, tensor<100x8xf32> {quant_peft.name = "gradients/k"})
// CHECK:         %[[Y:.*]] = quant_peft.attention
// CHECK:         quant_peft.attention_gradient {{.*}} gave %[[Y]] cotangent %[[DY]]

// PLAN: exec.query_gradient
// PLAN: exec.key_gradient
!t = tensor<100x8xf32>
func.func @main(%q: !t {quant_peft.name = "q"}, %k: !t {quant_peft.name = "k"}) -> (!t {quant_peft.name = "y"}) {
  %y = quant_peft.attention %q, %k, %k scale 0.5 : (!t, !t, !t) -> !t
  return %y : !t
}
