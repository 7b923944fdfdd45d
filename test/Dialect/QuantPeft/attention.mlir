// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics | quant-peft-opt --split-input-file | FileCheck %s

// CHECK-LABEL: @everything
// CHECK: quant_peft.attention %{{.*}} mask %{{.*}} bias %{{.*}} scale 1.250000e-01 soft_cap 5.000000e+01 hidden_score -1.000000e+09
func.func @everything(%q: tensor<?x4x1x8xf16>, %k: tensor<2x?x8xf16>, %v: tensor<2x9x3xf32>,
                      %m: tensor<2x4x1x?xi1>, %b: tensor<2x4x1x9xbf16>) -> tensor<2x4x1x3xf16> {
  %y = quant_peft.attention %q, %k, %v mask %m bias %b scale 0.125 hidden_score -1.0e9 soft_cap 50.0
      : (tensor<?x4x1x8xf16>, tensor<2x?x8xf16>, tensor<2x9x3xf32>, tensor<2x4x1x?xi1>, tensor<2x4x1x9xbf16>)
      -> tensor<2x4x1x3xf16>
  return %y : tensor<2x4x1x3xf16>
}

// -----

func.func @ranks(%x: tensor<8xf32>) {
  // expected-error@+1 {{needs keys and values of one rank, at least 2}}
  %y = quant_peft.attention %x, %x, %x scale 1.0 : (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

!t = tensor<4x?xf32>
func.func @dynamic_depth(%x: !t) {
  // expected-error@+1 {{needs a static depth and static features}}
  %y = quant_peft.attention %x, %x, %x scale 1.0 : (!t, !t, !t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @key(%x: !t, %k: tensor<4x7xf32>) {
  // expected-error@+1 {{has the key 'tensor<4x7xf32>', expected 'tensor<4x8xf32>'}}
  %y = quant_peft.attention %x, %k, %x scale 1.0 : (!t, tensor<4x7xf32>, !t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @mask(%x: !t, %m: tensor<4xi1>) {
  // expected-error@+1 {{has the mask 'tensor<4xi1>', expected 'tensor<4x4xi1>'}}
  %y = quant_peft.attention %x, %x, %x mask %m scale 1.0 : (!t, !t, !t, tensor<4xi1>) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @cap(%x: !t) {
  // expected-error@+1 {{needs a finite scale, and a soft cap that is finite and not zero}}
  %y = quant_peft.attention %x, %x, %x scale 1.0 soft_cap 0.0 : (!t, !t, !t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @hidden(%x: !t) {
  // expected-error@+1 {{needs a mask for its hidden score}}
  %y = quant_peft.attention %x, %x, %x scale 1.0 hidden_score -9.0 : (!t, !t, !t) -> !t
  return
}

// -----

// CHECK-LABEL: @gradient
// CHECK: quant_peft.attention_gradient %{{.*}} mask %{{.*}} scale 1.250000e-01 gave %arg0 cotangent %arg0
!t = tensor<?x8xf32>
func.func @gradient(%x: !t, %m: tensor<?x?xi1>) -> !t {
  %dq, %dk, %dv = quant_peft.attention_gradient %x, %x, %x mask %m scale 0.125 gave %x cotangent %x
      : (!t, !t, !t, tensor<?x?xi1>, !t, !t) -> (!t, !t, !t)
  return %dk : !t
}

// -----

!t = tensor<4x8xf32>
func.func @gradient_shape(%x: !t) {
  // expected-error@+1 {{needs each gradient in the shape of its tensor}}
  %d:3 = quant_peft.attention_gradient %x, %x, %x scale 1.0 gave %x cotangent %x
      : (!t, !t, !t, !t, !t) -> (!t, tensor<8x4xf32>, !t)
  return
}
