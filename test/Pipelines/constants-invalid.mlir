// Globals are computed only when the file is written, so these need the driver.

// RUN: split-file %s %t
// DEFINE: %{compile} = not quant-peft-compile --weights %models/small_module/weights.safetensors -o %t/out.qpf

// RUN: %{compile} %t/absent.mlir 2>&1 | FileCheck %s --check-prefix=ABSENT
// ABSENT: weight 'absent' is in no weights file

// RUN: %{compile} %t/mistyped.mlir 2>&1 | FileCheck %s --check-prefix=TYPE
// TYPE: weight 'params/Dense_0/bias' is stored as {{.*}}2], but the model takes {{.*}}3]

// RUN: not quant-peft-compile %t/resource.mlir -o %t/out.qpf 2>&1 | FileCheck %s --check-prefix=RESOURCE
// RESOURCE: resource 'short' has 4 bytes, which is not 'tensor<2xf32>'

// RUN: not quant-peft-compile %t/sparse.mlir -o %t/out.qpf 2>&1 | FileCheck %s --check-prefix=SPARSE
// SPARSE: only dense constants are supported

// RUN: not quant-peft-compile %t/huge.mlir -o %t/out.qpf 2>&1 | FileCheck %s --check-prefix=HUGE
// HUGE: constant of type 'tensor<2xf32>' holds a value at [1] that overflows the 'f16' scale of q4_0

// RUN: not quant-peft-compile %t/infinite.mlir -o %t/out.qpf 2>&1 | FileCheck %s --check-prefix=INFINITE
// INFINITE: constant of type 'tensor<2xf32>' holds an infinity at [1]

// RUN: %python -c "import numpy, safetensors.numpy, sys; \
// RUN:   safetensors.numpy.save_file({'codes': numpy.int8([7, 8])}, sys.argv[1])" %t/codes.safetensors
// RUN: %{compile} --weights %t/codes.safetensors %t/codes.mlir 2>&1 | FileCheck %s --check-prefix=CODES
// CODES: weight 'codes' holds 8 at [1], which does not fit in 4 bits

//--- absent.mlir
func.func @main() -> tensor<2xf32> {
  %0 = quant_peft.weight "absent" : tensor<2xf32>
  return %0 : tensor<2xf32>
}

//--- mistyped.mlir
func.func @main() -> tensor<3xf32> {
  %0 = quant_peft.weight "params/Dense_0/bias" : tensor<3xf32>
  return %0 : tensor<3xf32>
}

//--- resource.mlir
func.func @main() -> tensor<2xf32> {
  %0 = arith.constant dense_resource<short> : tensor<2xf32>
  return %0 : tensor<2xf32>
}
{-# dialect_resources: { builtin: { short: "0x040000000000803F" } } #-}

//--- sparse.mlir
func.func @main() -> tensor<2xf32> {
  %0 = arith.constant sparse<[[1]], [2.0]> : tensor<2xf32>
  return %0 : tensor<2xf32>
}

//--- huge.mlir
func.func @main() -> tensor<2xf32> {
  %w = arith.constant dense<[1.0, 1.0e6]> : tensor<2xf32>
  %0 = quant_peft.simulate_quant <q4_0> %w along [0] : tensor<2xf32>
  return %0 : tensor<2xf32>
}

//--- infinite.mlir
func.func @main() -> tensor<2xf32> {
  %w = arith.constant dense<[1.0, 0x7F800000]> : tensor<2xf32>
  %0 = quant_peft.simulate_quant <int4> %w along [0] : tensor<2xf32>
  return %0 : tensor<2xf32>
}

//--- codes.mlir
func.func @main() -> tensor<2xi4> {
  %0 = quant_peft.weight "codes" : tensor<2xi4>
  return %0 : tensor<2xi4>
}
