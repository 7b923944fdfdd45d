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
  // expected-error@+1 {{needs rows of 104 or 312 16-bit floats, or of 256 bytes}}
  %y = exec.matmul %x, %w {panels = #layout} : (tensor<1x100xf16>, tensor<576xi32>) -> tensor<1x20xf32>
  return
}

// -----

// CHECK-LABEL: @slab_rows
// CHECK: exec.slab_rows {{.*}} -> tensor<?x312xbf16>
// CHECK: exec.slab_rows {{.*}} -> tensor<?x256xi8>
func.func @slab_rows(%x: tensor<?x100xf32>) -> (tensor<?x312xbf16>, tensor<?x256xi8>) {
  %parts = exec.slab_rows %x {depth = #exec.depth<100 by 64>} : (tensor<?x100xf32>) -> tensor<?x312xbf16>
  %bytes = exec.slab_rows %x {depth = #exec.depth<100 by 64>} : (tensor<?x100xf32>) -> tensor<?x256xi8>
  return %parts, %bytes : tensor<?x312xbf16>, tensor<?x256xi8>
}

// -----

func.func @split_depth(%x: tensor<1x10x10xf32>) {
  // expected-error@+1 {{needs the depth as one axis}}
  %y = exec.slab_rows %x {depth = #exec.depth<100 by 64>} : (tensor<1x10x10xf32>) -> tensor<1x104xf16>
  return
}

// -----

#layout = #exec.fragments<batches = 1, columns = 20, depth = <100 by 64>, scheme = <int4:group=64>>
func.func @tiles(%x: tensor<1x104xf16>, %w: tensor<576xi32>) {
  // expected-error@+1 {{takes no tiles or windows with fragments}}
  %y = exec.matmul %x, %w {panels = #layout, tiles = #exec.tiles<batches = 1, height = 4, depth = <100 by 64>, type = f32>}
      : (tensor<1x104xf16>, tensor<576xi32>) -> tensor<1x20xf32>
  return
}

// -----

#layout = #exec.fragments<batches = 1, columns = 16, depth = <128 by 64>, scheme = <nf4:group=64>>
func.func @bytes(%x: tensor<1x256xi8>, %w: tensor<384xi32>) {
  // expected-error@+1 {{cannot multiply these fragments by bytes}}
  %y = exec.matmul %x, %w {panels = #layout} : (tensor<1x256xi8>, tensor<384xi32>) -> tensor<1x16xf32>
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
