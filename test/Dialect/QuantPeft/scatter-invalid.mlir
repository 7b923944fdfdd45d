// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

func.func @axis(%d: tensor<2x3xf32>, %i: tensor<1x1xi32>, %u: tensor<1x1xf32>) {
  // expected-error @+1 {{has axis 2, expected one in [-2, 2)}}
  %0 = quant_peft.scatter replace %u into %d at %i axis 2 : tensor<1x1xf32>, tensor<2x3xf32>, tensor<1x1xi32>
  return
}

// -----

func.func @element_type(%d: tensor<3xf32>, %i: tensor<1xi32>, %u: tensor<1xf16>) {
  // expected-error @+1 {{has updates of 'f16', expected 'f32'}}
  %0 = quant_peft.scatter replace %u into %d at %i axis 0 : tensor<1xf16>, tensor<3xf32>, tensor<1xi32>
  return
}

// -----

func.func @unsigned_floats(%d: tensor<3xf32>, %i: tensor<1xi32>, %u: tensor<1xf32>) {
  // expected-error @+1 {{cannot combine 'f32' by 'umin'}}
  %0 = quant_peft.scatter umin %u into %d at %i axis 0 : tensor<1xf32>, tensor<3xf32>, tensor<1xi32>
  return
}

// -----

func.func @boolean_sum(%d: tensor<3xi1>, %i: tensor<1xi32>, %u: tensor<1xi1>) {
  // expected-error @+1 {{cannot combine 'i1' by 'add'}}
  %0 = quant_peft.scatter add %u into %d at %i axis 0 : tensor<1xi1>, tensor<3xi1>, tensor<1xi32>
  return
}

// -----

func.func @rank(%d: tensor<2x3xf32>, %i: tensor<1xi32>, %u: tensor<1x1xf32>) {
  // expected-error @+1 {{has indices of rank 1 and updates of rank 2, expected the data's rank 2}}
  %0 = quant_peft.scatter replace %u into %d at %i axis 0 : tensor<1x1xf32>, tensor<2x3xf32>, tensor<1xi32>
  return
}

// -----

func.func @few_updates(%d: tensor<2x3xf32>, %i: tensor<4x1xi32>, %u: tensor<3x1xf32>) {
  // expected-error @+1 {{has 4 indices on axis 0, expected at most the 3 of the updates}}
  %0 = quant_peft.scatter replace %u into %d at %i axis 0 : tensor<3x1xf32>, tensor<2x3xf32>, tensor<4x1xi32>
  return
}

// -----

func.func @little_data(%d: tensor<2x3xf32>, %i: tensor<1x4xi64>, %u: tensor<1x4xf32>) {
  // expected-error @+1 {{has 4 indices on axis 1, expected at most the 3 of the data}}
  %0 = quant_peft.scatter replace %u into %d at %i axis 0 : tensor<1x4xf32>, tensor<2x3xf32>, tensor<1x4xi64>
  return
}
