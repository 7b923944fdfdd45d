// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics=only-expected
// Upstream adds "failed to infer returned types" to each message of ours.

func.func @descending_axes(%w: tensor<4x2xf32>) {
  // expected-error @+1 {{axes [1, 0] must ascend and lie within rank 2}}
  %0:2 = quant_peft.quantize <int4> %w along [1, 0] : (tensor<4x2xf32>) -> (tensor<4x2xi4>, tensor<1x1xf32>)
  return
}

// -----

func.func @axis_past_rank(%w: tensor<4x2xf32>) {
  // expected-error @+1 {{axes [2] must ascend and lie within rank 2}}
  %0 = quant_peft.simulate_quant <int4> %w along [2] : tensor<4x2xf32>
  return
}

// -----

func.func @negative_axis(%w: tensor<4x2xf32>) {
  // expected-error @+1 {{axes [-1] must ascend and lie within rank 2}}
  %0 = quant_peft.simulate_quant <int4> %w along [-1] : tensor<4x2xf32>
  return
}

// -----

func.func @empty_axis(%w: tensor<0x2xf32>) {
  // expected-error @+1 {{cannot quantize along the empty axis 0}}
  %0 = quant_peft.simulate_quant <int4> %w along [0] : tensor<0x2xf32>
  return
}

// -----

func.func @dynamic_groups(%w: tensor<2x?xf32>) {
  // expected-error @+1 {{cannot form groups along the dynamic axis 1; only the first of several may be dynamic}}
  %0 = quant_peft.simulate_quant <q4_0> %w along [0, 1] : tensor<2x?xf32>
  return
}

// -----

func.func @groups_without_axis(%w: tensor<4x2xf32>) {
  // expected-error @+1 {{scheme 'int4:group=2' needs an axis to form groups along}}
  %0 = quant_peft.simulate_quant <int4:group=2> %w : tensor<4x2xf32>
  return
}

// -----

func.func @scale_type(%w: tensor<4xf32>, %s: tensor<1xf16>) {
  // expected-error @+1 {{scheme 'int4' has scales of type 'f32', not 'f16'}}
  %0:2 = quant_peft.quantize <int4> %w scale %s : (tensor<4xf32>, tensor<1xf16>) -> (tensor<4xi4>, tensor<1xf16>)
  return
}

// -----

func.func @scale_rank(%w: tensor<4x2xf32>, %s: tensor<2xf32>) {
  // expected-error @+1 {{scale of type 'tensor<2xf32>' does not broadcast to 'tensor<4x2xf32>'}}
  %0:2 = quant_peft.quantize <int4> %w scale %s : (tensor<4x2xf32>, tensor<2xf32>) -> (tensor<4x2xi4>, tensor<2xf32>)
  return
}

// -----

func.func @returned_scale(%w: tensor<4x2xf32>) {
  // expected-error @+1 {{are incompatible with return type(s)}}
  %0:2 = quant_peft.quantize <int4> %w along [0] : (tensor<4x2xf32>) -> (tensor<4x2xi4>, tensor<4x1xf32>)
  return
}

// -----

func.func @scale_extent(%c: tensor<4xi4>, %s: tensor<2xf32>) {
  // expected-error @+1 {{scale of type 'tensor<2xf32>' does not broadcast to 'tensor<4xf32>'}}
  %0 = quant_peft.dequantize <int4> %c, %s : (tensor<4xi4>, tensor<2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @group_count(%c: tensor<33xi4>, %s: tensor<1xf16>) {
  // expected-error @+1 {{scale of type 'tensor<1xf16>' does not broadcast to 'tensor<2xf16>'}}
  %0 = quant_peft.dequantize <q4_0> %c, %s along [0] : (tensor<33xi4>, tensor<1xf16>) -> tensor<33xf32>
  return
}

// -----

func.func @code_width(%c: tensor<4xi8>, %s: tensor<1xf32>) {
  // expected-error @+1 {{scheme 'int4' has codes of type 'i4', not 'i8'}}
  %0 = quant_peft.dequantize <int4> %c, %s : (tensor<4xi8>, tensor<1xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @result_shape(%c: tensor<4xi4>, %s: tensor<1xf32>) {
  // expected-error @+1 {{are incompatible with return type(s)}}
  %0 = quant_peft.dequantize <int4> %c, %s : (tensor<4xi4>, tensor<1xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @unknown_method(%w: tensor<32x33xf32>) {
  // expected-error @+1 {{unknown method 'nf3'; expected none, int4, int8, q4_0, q4_0_transpose, sfp8 or a <scheme>}}
  %0 = quant_peft.simulate_quant nf3 %w : tensor<32x33xf32>
  return
}

// -----

func.func @no_scheme_or_method(%w: tensor<32x33xf32>) {
  // expected-error @+1 {{needs either a scheme or a method}}
  %0 = "quant_peft.simulate_quant"(%w) : (tensor<32x33xf32>) -> tensor<32x33xf32>
  return
}

// -----

func.func @method_with_axes(%w: tensor<32x33xf32>) {
  // expected-error @+1 {{has axes [0], but method 'q4_0' takes none}}
  %0 = quant_peft.simulate_quant q4_0 %w along [0] : tensor<32x33xf32>
  return
}

// -----

func.func @method_without_its_axis(%w: tensor<32xf32>) {
  // expected-error @+1 {{has an input of rank 1, but its method needs at least 2}}
  %0 = quant_peft.simulate_quant q4_0_transpose %w : tensor<32xf32>
  return
}

// -----

func.func @short_block(%w: tensor<32x33xf32>) {
  // expected-error @+1 {{axis 1 has extent 33, expected a multiple of 32}}
  %0 = quant_peft.simulate_quant q4_0 %w : tensor<32x33xf32>
  return
}

// -----

func.func @sfp8_codes(%w: tensor<4xf32>) {
  // expected-error @+1 {{scheme 'sfp8' has no integer codes, and can only be simulated}}
  %0:2 = quant_peft.quantize <sfp8> %w along [0] : (tensor<4xf32>) -> (tensor<4xi8>, tensor<1xf32>)
  return
}

// -----

func.func @sfp8_restored(%q: tensor<4xi8>, %s: tensor<1xf32>) {
  // expected-error @+1 {{scheme 'sfp8' has no integer codes}}
  %0 = quant_peft.dequantize <sfp8> %q, %s : (tensor<4xi8>, tensor<1xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @pack_short_block(%q: tensor<40xi4>, %s: tensor<2xf16>) {
  // expected-error @+1 {{axis 0 has extent 40, expected a multiple of 32}}
  %0 = quant_peft.pack_q4_0 %q, %s : (tensor<40xi4>, tensor<2xf16>) -> tensor<2x18xi8>
  return
}

// -----

func.func @pack_scales(%q: tensor<64xi4>, %s: tensor<1xf16>) {
  // expected-error @+1 {{has scales of type 'tensor<1xf16>', expected 'tensor<2xf16>'}}
  %0 = quant_peft.pack_q4_0 %q, %s : (tensor<64xi4>, tensor<1xf16>) -> tensor<2x18xi8>
  return
}

// -----

func.func @unpack_bytes(%b: tensor<2x16xi8>) {
  // expected-error @+1 {{has blocks of type 'tensor<2x16xi8>', expected a shape [..., blocks, 18]}}
  %0:2 = quant_peft.unpack_q4_0 %b : (tensor<2x16xi8>) -> (tensor<64xi4>, tensor<2xf16>)
  return
}
