// A file's metadata may describe a tensor that is made of others.

// DEFINE: %{joined} =
// DEFINE: %{compile} = %python -c "import numpy, safetensors.numpy, sys; \
// DEFINE:     parts = {'a': numpy.ones(2, 'f4'), 'b': numpy.ones(2, 'f4'), 'half': numpy.ones(2, 'f2')}; \
// DEFINE:     safetensors.numpy.save_file(parts, sys.argv[1], {'quant_peft.joined:w': sys.argv[2]})" \
// DEFINE:     %t.safetensors '%{joined}' \
// DEFINE:   && not quant-peft-compile %s --weights %t.safetensors -o %t.qpf 2>&1

// REDEFINE: %{joined} = a and b
// RUN: %{compile} | FileCheck %s --check-prefix=JSON
// JSON: the joined tensor 'w' is not described in JSON

// REDEFINE: %{joined} = {"parts": ["a", "b"]}
// RUN: %{compile} | FileCheck %s --check-prefix=FIELDS
// FIELDS: the joined tensor 'w' needs a shape, parts, and a name of its own

// REDEFINE: %{joined} = {"parts": ["a", "c"], "shape": [2, 2]}
// RUN: %{compile} | FileCheck %s --check-prefix=ABSENT
// ABSENT: the joined tensor 'w' lacks its part 'c'

// REDEFINE: %{joined} = {"parts": ["a", "half"], "shape": [2, 2]}
// RUN: %{compile} | FileCheck %s --check-prefix=TYPE
// TYPE: the joined tensor 'w' needs floats of one type, but 'half' is F16

// REDEFINE: %{joined} = {"parts": ["a"], "shape": [2, 2]}
// RUN: %{compile} | FileCheck %s --check-prefix=SIZE
// SIZE: the joined tensor 'w' has parts that do not make up F32

func.func @main() -> tensor<2x2xf32> {
  %w = quant_peft.weight "w" : tensor<2x2xf32>
  return %w : tensor<2x2xf32>
}
