// RUN: quant-peft-opt %s --quant-peft-lora="rank=2 layers=.*" | FileCheck %s --check-prefix=LAYERS
// RUN: quant-peft-opt %s --quant-peft-lora="rank=2 layers=table dora" | FileCheck %s --check-prefix=LOOKUP
// RUN: quant-peft-opt %s --quant-peft-lora="dora stored-gains" | FileCheck %s --check-prefix=GAINS
// RUN: quant-peft-opt %s --quant-peft-lora="dropout=0.5 switch-dropout" | FileCheck %s --check-prefix=SWITCH
// RUN: quant-peft-opt %s --quant-peft-train=only-evaluate | FileCheck %s --check-prefix=EVALUATE --implicit-check-not=func.func

// LAYERS-NOT: is_lookup = true
// LAYERS:     is_lookup = false
// LAYERS-NOT: is_lookup = true

// LOOKUP:      is_lookup = true
// LOOKUP:      func @main
// LOOKUP-SAME:   tensor<9x2xf32> {quant_peft.name = "adapters/table/lora/a"}
// LOOKUP-SAME:   tensor<2x4xf32> {quant_peft.name = "adapters/table/lora/b"}
// LOOKUP-SAME:   tensor<4xf32> {quant_peft.name = "adapters/table/lora/magnitude"}
// LOOKUP:      func @init_adapters
// LOOKUP:        quant_peft.normal

// GAINS:      func @main({{.*}}tensor<3xf32> {quant_peft.name = "adapters/head/lora/gain"}
// GAINS-NOT:    math.sqrt
// GAINS:      func @init_adapters
// GAINS:      func @find_gains({{.*}}"adapters/head/lora/magnitude"{{.*}} -> {{.*}}"adapters/head/lora/gain"

// SWITCH: func @main({{.*}}tensor<i1> {quant_peft.name = "is_training"}

// EVALUATE: func.func @evaluate({{.*}}"targets"
func.func @main(%ids: tensor<5xi32>) -> tensor<5x3xf32> {
  %table = quant_peft.weight "table/w" : tensor<9x4xf32>
  %head = quant_peft.weight "head/w" : tensor<4x3xf32>
  %x = quant_peft.embed %table[%ids] at "table" : (tensor<9x4xf32>, tensor<5xi32>) -> tensor<5x4xf32>
  %y = quant_peft.dense %x, %head at "head" : (tensor<5x4xf32>, tensor<4x3xf32>) -> tensor<5x3xf32>
  return %y : tensor<5x3xf32>
}
