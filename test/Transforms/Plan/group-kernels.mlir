// RUN: quant-peft-opt %s --quant-peft-quantize="scheme=q4_0 rules=v=int8" -o %t
// RUN: quant-peft-opt %t --quant-peft-kernels-pipeline=target=cuda --quant-peft-group-kernels=target=cuda \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: quant-peft-opt %t --quant-peft-kernels-pipeline --quant-peft-group-kernels \
// RUN:   | FileCheck %s --implicit-check-not=exec.prologue

!x = tensor<1x64xf16>
!w = tensor<64x64xf16>

// The layers of one input come together whatever their schemes, so the last
// passes the one between.
// CHECK-LABEL: func.func @shared_input
// GPU: %[[ROWS:.*]] = call {{.*}}(%arg0) {exec.prologue}
// GPU: call {{.*}}(%[[ROWS]], %{{[0-9]+}}) :
// CHECK: call {{.*}} {exec.beside}
// CHECK: call
// CHECK: return
func.func @shared_input(%x: !x) -> (!x, !x) {
  %wq = quant_peft.weight "q" : !w
  %wo = quant_peft.weight "o" : !w
  %wv = quant_peft.weight "v" : !w
  %rows = arith.mulf %x, %x : !x
  %q = quant_peft.dense %rows, %wq : (!x, !w) -> !x
  %o = quant_peft.dense %q, %wo : (!x, !w) -> !x
  %v = quant_peft.dense %rows, %wv : (!x, !w) -> !x
  return %o, %v : !x, !x
}

// CHECK-LABEL: func.func @chain
// CHECK-NOT: exec.beside
// CHECK: return
func.func @chain(%x: !x) -> !x {
  %w = quant_peft.weight "q" : !w
  %once = quant_peft.dense %x, %w : (!x, !w) -> !x
  %twice = quant_peft.dense %once, %w : (!x, !w) -> !x
  return %twice : !x
}
