// RUN: quant-peft-opt %s --quant-peft-grad=wrt=arg0 --split-input-file --verify-diagnostics

func.func @op(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{'quant_peft.prune' has no gradient rule}}
  %y, %threshold = quant_peft.prune magnitude %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @scalar(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.map ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) (%a: f32, %old: f32) {
    // expected-error @+1 {{'math.clampf' has no gradient rule}}
    %b = math.clampf %a to [%a, %a] : f32
    linalg.yield %b : f32
  }
  return %y : tensor<4xf32>
}

// -----

func.func @product(%x: tensor<4xf32>, %one: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{has no gradient rule for a reduction that is no sum, maximum or minimum}}
  %y = linalg.reduce { arith.mulf } ins(%x : tensor<4xf32>) outs(%one : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

func.func @scale(%scale: tensor<1xf32>, %codes: tensor<4xi4>) -> tensor<4xf32> {
  // expected-error @+1 {{'quant_peft.dequantize' has no gradient rule for its scale}}
  %y = quant_peft.dequantize <int4> %codes, %scale : (tensor<4xi4>, tensor<1xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @scatter(%x: tensor<4xf32>, %i: tensor<4xi32>) -> tensor<4xf32> {
  // expected-error @+1 {{has no gradient rule unless it adds or replaces, with an update for each index}}
  %y = quant_peft.scatter mul %x into %x at %i axis 0 : tensor<4xf32>, tensor<4xf32>, tensor<4xi32>
  return %y : tensor<4xf32>
}

// -----

func.func @uneven(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{has no gradient rule that clips to the uneven steps of nf4}}
  %y = quant_peft.simulate_quant <nf4> %x along [0] {quant_peft.clipped_gradient} : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @custom(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{the gradient passes through 'Reverse', whose custom derivative cannot be followed}}
  %y = linalg.copy {quant_peft.gradient = "Reverse"} ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
