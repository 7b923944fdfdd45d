// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics=only-expected
// Upstream adds "failed to infer returned types" to each message of ours.

func.func @no_arrow(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{equation 'bi,io' must have the form input,kernel->output}}
  %0 = quant_peft.einsum "bi,io" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @three_operands(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{must have the form input,kernel->output}}
  %0 = quant_peft.einsum "bi,ir,ro->bo" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @kernel_ellipsis(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{may have '...' only in both the input and the output}}
  %0 = quant_peft.einsum "bi,i...->bo" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @lost_ellipsis(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{may have '...' only in both the input and the output}}
  %0 = quant_peft.einsum "...i,io->o" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @digit(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{has a label that is no letter}}
  %0 = quant_peft.einsum "b1,1o->bo" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @diagonal(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{repeats a label within a term}}
  %0 = quant_peft.einsum "ii,io->io" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @rank(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{does not fit an input of rank 2 and a kernel of rank 2}}
  %0 = quant_peft.einsum "bti,io->bto" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @lone_label(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{has the label 'b' in only one term}}
  %0 = quant_peft.einsum "bi,io->o" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @too_many_axes(%x: tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xf32>, %w: tensor<1x2xf32>) {
  // expected-error @+1 {{has more than 52 axes}}
  %0 = quant_peft.dense %x, %w : (tensor<1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1x1xf32>, tensor<1x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @extents(%x: tensor<4xf32>, %w: tensor<3x2xf32>) {
  // expected-error @+1 {{axis 0 of the kernel has extent 3, but its partner in the input has 4}}
  %0 = quant_peft.dense %x, %w : (tensor<4xf32>, tensor<3x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @bias_order(%x: tensor<4xf32>, %w: tensor<4x2x3xf32>, %b: tensor<2x3xf32>) {
  // expected-error @+1 {{bias has type 'tensor<2x3xf32>', expected 'tensor<3x2xf32>'}}
  %0 = quant_peft.einsum "i,imn->nm" %x, %w bias %b : (tensor<4xf32>, tensor<4x2x3xf32>, tensor<2x3xf32>) -> tensor<3x2xf32>
  return
}

// -----

func.func @result_shape(%x: tensor<1x4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+1 {{are incompatible with return type(s)}}
  %0 = quant_peft.einsum "bi,io->ob" %x, %w : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @code_width(%x: tensor<4xf32>, %c: tensor<4x2xi4>, %s: tensor<1x2xf32>) {
  // expected-error @+1 {{scheme 'int8' has codes of type 'i8', not 'i4'}}
  %0 = quant_peft.int_dense <int8> %x, %c scale %s : (tensor<4xf32>, tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @groups_off_the_contraction(%x: tensor<2xf32>, %c: tensor<4x2xi4>, %s: tensor<2x2xf32>) {
  // expected-error @+1 {{does not broadcast to 'tensor<4x1xf32>'}}
  %0 = quant_peft.int_einsum <int4:group=2> "i,oi->o" %x, %c scale %s : (tensor<2xf32>, tensor<4x2xi4>, tensor<2x2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @small_groups(%x: tensor<4xf32>, %c: tensor<4x2xi4>, %s: tensor<2x2xf32>) {
  // expected-error @+1 {{int8 activations need a static contraction, in groups that are multiples of 32}}
  %0 = quant_peft.int_dense <int4:group=2> %x, %c scale %s int8_activations : (tensor<4xf32>, tensor<4x2xi4>, tensor<2x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @dynamic_contraction(%x: tensor<?xf32>, %c: tensor<4x2xi4>, %s: tensor<1x2xf32>) {
  // expected-error @+1 {{int8 activations need a static contraction}}
  %0 = quant_peft.int_dense <int4> %x, %c scale %s int8_activations : (tensor<?xf32>, tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @no_contraction(%x: tensor<4xf32>, %c: tensor<2xi4>, %s: tensor<1xf32>) {
  // expected-error @+1 {{int8 activations need a static contraction}}
  %0 = quant_peft.int_einsum <int4> "b,o->bo" %x, %c scale %s int8_activations : (tensor<4xf32>, tensor<2xi4>, tensor<1xf32>) -> tensor<4x2xf32>
  return
}

// -----

func.func @flat_table(%t: tensor<4xf32>, %ids: tensor<3xi32>) {
  // expected-error @+1 {{table of type 'tensor<4xf32>' needs at least two axes and one row}}
  %0 = quant_peft.embed %t[%ids] : (tensor<4xf32>, tensor<3xi32>) -> tensor<3xf32>
  return
}

// -----

func.func @empty_table(%t: tensor<0x4xf32>, %ids: tensor<3xi32>) {
  // expected-error @+1 {{table of type 'tensor<0x4xf32>' needs at least two axes and one row}}
  %0 = quant_peft.embed %t[%ids] : (tensor<0x4xf32>, tensor<3xi32>) -> tensor<3x4xf32>
  return
}

// -----

func.func @dynamic_weight() {
  // expected-error @+1 {{must be statically shaped tensor}}
  %0 = quant_peft.weight "w" : tensor<?xf32>
  return
}

// -----

func.func @two_ellipses(%x: tensor<4xf32>, %w: tensor<4x2xf32>) {
  // expected-error @+2 {{may have '...' only in both the input and the output}}
  // expected-error @+1 {{failed to infer returned types}}
  %0 = quant_peft.einsum "...i...,io->...o" %x, %w : (tensor<4xf32>, tensor<4x2xf32>) -> tensor<2xf32>
  return
}
