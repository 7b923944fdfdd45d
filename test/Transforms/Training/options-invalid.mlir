// RUN: not quant-peft-opt %s --quant-peft-lora=rank=0 2>%t
// CHECK: the rank must be from 1 to 65536, but is 0
// RUN: not quant-peft-opt %s --quant-peft-lora=dropout=1 2>>%t
// CHECK: alpha must be finite and, for rslora, positive; and dropout in [0, 1)
// RUN: not quant-peft-opt %s --quant-peft-lora="slots dora" 2>>%t
// CHECK: slots go with neither DoRA nor dropout
// RUN: not quant-peft-opt %s --quant-peft-lora=init=zero 2>>%t
// CHECK: init must be gemma or peft, but is 'zero'
// RUN: not quant-peft-opt %s --quant-peft-lora=layers=L=x 2>>%t
// CHECK: 'L=x' must be PATTERN or PATTERN=RANK
// RUN: not quant-peft-opt %s --quant-peft-lora=layers=M 2>>%t
// CHECK: 'M' matches no layer
// RUN: not quant-peft-opt %s --quant-peft-lora=layers=L=0 2>>%t
// CHECK: there is no layer to add an adapter to
// RUN: not quant-peft-opt %s --quant-peft-lora --quant-peft-lora 2>>%t
// CHECK: the model already has a function 'init_adapters'
// RUN: not quant-peft-opt %s --quant-peft-grad=wrt=z 2>>%t
// CHECK: 'z' matches no float argument or weight
// RUN: not quant-peft-opt %s --quant-peft-train 2>>%t
// CHECK: there is nothing to train; add adapters, or name weights
// RUN: not quant-peft-opt %s --quant-peft-train=weights=v 2>>%t
// CHECK: 'v' matches no float weight
// RUN: not quant-peft-opt %s --quant-peft-train=beta1=1 2>>%t
// CHECK: beta1 must be in [0, 1), but is 1
// RUN: not quant-peft-opt %s --quant-peft-train=learning-rate=-1 2>>%t
// CHECK: learning-rate must be finite and not negative
// RUN: not quant-peft-opt %s --quant-peft-train=epsilon=0 2>>%t
// CHECK: epsilon must be positive in f32
// RUN: not quant-peft-opt %s --quant-peft-train=prune-ratio=2 2>>%t
// CHECK: prune-ratio must be in [0, 1]
// RUN: not quant-peft-opt %s --quant-peft-grad=wrt=w --quant-peft-train 2>>%t
// CHECK: training needs a model with one public function of one block, but this has 2
// RUN: not quant-peft-opt %s --quant-peft-rewrite-pipeline=lora=rnk=2 2>>%t
// CHECK: bad options 'rnk=2' for quant-peft-lora
// RUN: FileCheck %s < %t

func.func @main(%x: tensor<2x3xf32>) -> tensor<2x4xf32> {
  %w = quant_peft.weight "w" : tensor<3x4xf32>
  %y = quant_peft.dense %x, %w at "L" : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
