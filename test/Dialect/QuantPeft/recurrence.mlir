// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics | quant-peft-opt --split-input-file | FileCheck %s
// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics --convert-quant-peft-to-exec \
// RUN:   | FileCheck %s --check-prefix=EXEC

// CHECK: quant_peft.recurrence %arg0, %arg0, %arg0 log_decay %arg1 erasure %arg3 from %arg2
// EXEC:  exec.recurrence {{.*}} -> tensor<1x2x17x8xf32>
!t = tensor<1x9x2x8xf32>
!g = tensor<1x9x2x8x1xf32>
!s = tensor<1x2x8x8xf32>
func.func @delta_rule(%x: !t, %g: !g, %s: !s, %beta: tensor<1x9x2xf32>) -> (!t, !s) {
  %y, %last = quant_peft.recurrence %x, %x, %x log_decay %g erasure %beta from %s
      : (!t, !t, !t, !g, !s, tensor<1x9x2xf32>) -> (!t, !s)
  return %y, %last : !t, !s
}

// -----

!t = tensor<1x9x2x8xf32>
!g = tensor<1x9x2x4x1xf32>
!s = tensor<1x2x8x8xf32>
func.func @decay(%x: !t, %g: !g, %s: !s) {
  // expected-error@+1 {{has the decay 'tensor<1x9x2x4x1xf32>', expected 'tensor<1x9x2x8x1xf32>'}}
  %y:2 = quant_peft.recurrence %x, %x, %x log_decay %g from %s : (!t, !t, !t, !g, !s) -> (!t, !s)
  return
}

// -----

!t = tensor<1x1x1x?xf32>
!g = tensor<1x1x1x1x1xf32>
func.func @depth(%x: !t, %g: !g) {
  // expected-error@+1 {{needs static heads, and a static depth and features that are not empty}}
  %y:2 = quant_peft.recurrence %x, %x, %x log_decay %g from %x : (!t, !t, !t, !g, !t) -> (!t, !t)
  return
}

// -----

!t = tensor<1x1x1x1xf32>
!g = tensor<1x1x1x1x1xf32>
func.func @results(%x: !t, %g: !g) {
  // expected-error@+1 {{needs results of the types of its value and its state}}
  %y:2 = quant_peft.recurrence %x, %x, %x log_decay %g from %x : (!t, !t, !t, !g, !t) -> (!t, tensor<1x1x1x2xf32>)
  return
}
