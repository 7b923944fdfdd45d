// RUN: quant-peft-opt %s --quant-peft-assert-to-return | FileCheck %s

// CHECK-LABEL: @kernel
// CHECK-NEXT: cf.cond_br %arg0, ^[[REST:.*]], ^[[EXIT:.*]]
// CHECK-NEXT: ^[[REST]]:
// CHECK-NEXT: llvm.store
// CHECK-NEXT: llvm.return
// CHECK-NEXT: ^[[EXIT]]:
// CHECK-NEXT: llvm.return
llvm.func @kernel(%isInRange: i1, %address: !llvm.ptr) {
  cf.assert %isInRange, ""
  llvm.store %isInRange, %address : i1, !llvm.ptr
  llvm.return
}
