// DEFINE: %{weights} = %models/small_module/weights.safetensors
// DEFINE: %{bind} = --quant-peft-name-signature --quant-peft-bind-weights
// RUN: split-file %s %t

// RUN: quant-peft-opt %t/spellings.mlir %{bind}=files=%{weights} | FileCheck %s
// CHECK: func.func @main(%arg0: tensor<2xf32> {quant_peft.name = "x"})
// CHECK-NEXT: %[[BIAS:.*]] = quant_peft.weight "params/Dense_0/bias" : tensor<2xf32>
// CHECK-NEXT: quant_peft.weight "params/Dense_0/kernel" : tensor<4x2xf32>
// CHECK-NEXT: quant_peft.weight "params/Dense_1/bias" : tensor<3xf32>
// CHECK-NEXT: quant_peft.weight "params/Dense_1/kernel" : tensor<4x3xf32>
// CHECK-NEXT: return %[[BIAS]]

// RUN: quant-peft-opt %t/partial.mlir %{bind}="files=%{weights} inputs=lora" | FileCheck %s --check-prefix=INPUT
// INPUT: func.func @main(%arg0: tensor<2xf32> {quant_peft.name = "params/lora/a"})

// RUN: not quant-peft-opt %t/partial.mlir %{bind}=files=%{weights} 2>&1 | FileCheck %s --check-prefix=MISSING
// MISSING: weight 'params/lora/a' is missing from the weights file; if it is a run-time input, say so with --input

// RUN: not quant-peft-opt %t/partial.mlir %{bind}=inputs=lor 2>&1 | FileCheck %s --check-prefix=UNMATCHED
// UNMATCHED: input pattern 'lor' matches no argument

// RUN: not quant-peft-opt %t/transposed.mlir %{bind}=files=%{weights} 2>&1 | FileCheck %s --check-prefix=TYPE
// TYPE: weight 'params/Dense_0/kernel' is stored as {{.*}}4{{.*}}2], but the model takes {{.*}}2{{.*}}4]

// RUN: not quant-peft-opt %t/other.mlir %{bind}=files=%{weights} 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: the weights file has no tensor that the model takes, such as 'encoder/w'

// RUN: not quant-peft-opt %t/unnamed.mlir %{bind}=files=%{weights} 2>&1 | FileCheck %s --check-prefix=UNNAMED
// UNNAMED: its arguments have no names, so export it with as_text(debug_info=True)

// RUN: not quant-peft-opt %t/spellings.mlir %{bind}=files=%{weights},%{weights} 2>&1 | FileCheck %s --check-prefix=TWICE
// TWICE: tensor 'params/{{.*}}' is in '{{.*}}' and in an earlier weights file

// RUN: not quant-peft-opt %t/spellings.mlir %{bind}=files=%t/absent.safetensors 2>&1 | FileCheck %s --check-prefix=ABSENT
// ABSENT: error: {{.*}}absent.safetensors

//--- spellings.mlir
func.func @main(%exact: tensor<2xf32> loc("params['Dense_0']['bias']"),
                %prefixed: tensor<4x2xf32> loc("variables['params']['Dense_0']['kernel']"),
                %dotted: tensor<3xf32> loc("state['params.Dense_1.bias']"),
                %nnx: tensor<4x3xf32> loc("params['Dense_1']['kernel'].value"),
                %x: tensor<2xf32> loc("x")) -> tensor<2xf32> {
  return %exact : tensor<2xf32>
}

//--- partial.mlir
func.func @main(%bias: tensor<2xf32> loc("params['Dense_0']['bias']"), %a: tensor<2xf32> loc("params['lora']['a']")) {
  return
}

//--- transposed.mlir
func.func @main(%kernel: tensor<2x4xf32> loc("params['Dense_0']['kernel']")) {
  return
}

//--- other.mlir
func.func @main(%w: tensor<2xf32> loc("encoder['w']")) {
  return
}

//--- unnamed.mlir
func.func @main(%w: tensor<2xf32>) {
  return
}
