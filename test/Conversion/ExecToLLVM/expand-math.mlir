// RUN: quant-peft-opt %s --quant-peft-expand-math | FileCheck %s

// CHECK-LABEL: @polynomials
// CHECK-NOT: {{math.exp|math.tanh|call}}
// CHECK: return
func.func @polynomials(%x: vector<8xf32>) -> vector<8xf32> {
  %0 = math.exp %x : vector<8xf32>
  %1 = math.tanh %0 : vector<8xf32>
  return %1 : vector<8xf32>
}

// CHECK-LABEL: @libm
// CHECK: call @cbrtf
// CHECK: call @erf(
func.func @libm(%x: f32, %y: f64) -> (f32, f64) {
  %0 = math.cbrt %x : f32
  %1 = math.erf %y : f64
  return %0, %1 : f32, f64
}

// A polynomial would lose the large angles of rotary embeddings.
// CHECK-LABEL: @sine
// CHECK-NEXT: math.sin
func.func @sine(%x: vector<8xf32>) -> vector<8xf32> {
  %0 = math.sin %x : vector<8xf32>
  return %0 : vector<8xf32>
}

// A GPU has no sine of its own that is exact.
// RUN: quant-peft-opt %s --quant-peft-expand-math=target=cuda | FileCheck %s --check-prefix=CUDA
// CUDA-LABEL: @polynomials
// CUDA-NOT: call
// CUDA-LABEL: @libm
// CUDA-LABEL: @sine
// CUDA-COUNT-8: call @sinf
