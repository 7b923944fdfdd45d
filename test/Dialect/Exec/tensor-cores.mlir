// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics | FileCheck %s

#layout = #exec.fragments<batches = 1, columns = 20, depth = <100 by 64>, scheme = <int4:group=64>>
// CHECK-LABEL: @split_rows
// CHECK: exec.matmul {{.*}} #exec.fragments<batches = 1, columns = 20, depth = <100 by 64>, scheme = <int4:group=64>>
func.func @split_rows(%x: tensor<?x312xbf16>, %w: tensor<576xi32>) -> tensor<?x20xf32> {
  %y = exec.matmul %x, %w {panels = #layout} : (tensor<?x312xbf16>, tensor<576xi32>) -> tensor<?x20xf32>
  return %y : tensor<?x20xf32>
}

// -----

#layout = #exec.fragments<batches = 1, columns = 20, depth = <100 by 64>, scheme = <int4:group=64>>
func.func @unpadded(%x: tensor<1x100xf16>, %w: tensor<576xi32>) {
  // expected-error@+1 {{needs no tiles, and rows of 104 or 312 floats}}
  %y = exec.matmul %x, %w {panels = #layout} : (tensor<1x100xf16>, tensor<576xi32>) -> tensor<1x20xf32>
  return
}

// -----

// expected-error@+1 {{fragments need batches, columns, and a scheme with integer codes}}
#layout = #exec.fragments<batches = 1, columns = 20, depth = <100 by 100>, scheme = <sfp8>>

// -----

!t = tensor<4x8xf32>
func.func @attention(%x: !t) {
  // expected-error@+1 {{has the result 'tensor<8xf32>', expected 'tensor<4x8xf32>'}}
  %y = exec.attention %x, %x, %x scale 1.0 : (!t, !t, !t) -> tensor<8xf32>
  return
}
