// RUN: quant-peft-opt %s --quant-peft-convert-stablehlo --split-input-file --verify-diagnostics

func.func @convolution_ranks(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected operands and a result of one rank, at least 2}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @group_counts(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected positive group counts, of which one is 1}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 2, feature_group_count = 2} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @dimension_numbers(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected dimension numbers such as}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 1, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @groups(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected batches and features that fit its groups}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1, feature_group_count = 2} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @stride(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected strides and dilations that are positive constants}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [0]}
      {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @reversal(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected a window with an entry for each axis}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {reverse = [false, true]}
      {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @huge_padding(%x: tensor<1x4x2xf32>, %w: tensor<2x2x2xf32>) {
  // expected-error @+1 {{expected amounts of 32 bits}}
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[0, 4294967296]]}
      {batch_group_count = 1, feature_group_count = 1} : (tensor<1x4x2xf32>, tensor<2x2x2xf32>) -> tensor<1x3x2xf32>
  return
}

// -----

func.func @window_rank(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a window with an entry for each axis}}
  %0 = "stablehlo.reduce_window"(%x, %v) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) {window_dimensions = array<i64: 1, 1>} : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @empty_window(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a window that is not empty}}
  %0 = "stablehlo.reduce_window"(%x, %v) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) {window_dimensions = array<i64: 0>} : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @window_result(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected extents that fit its result}}
  %0 = "stablehlo.reduce_window"(%x, %v) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) {window_dimensions = array<i64: 2>} : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @initial_type(%x: tensor<4xf32>, %v: tensor<i32>) {
  // expected-error @+1 {{expected initial values and results that fit the inputs' types}}
  %0 = "stablehlo.reduce"(%x, %v) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) : (tensor<4xf32>, tensor<i32>) -> tensor<4xf32>
  return
}

// -----

func.func @no_comparator(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a comparator with two arguments for each operand}}
  %0 = "stablehlo.sort"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @comparator_result(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a region that returns scalars of the right types}}
  %0 = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @top_of_scalar(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected an operand, and two results of its rank}}
  %0:2 = chlo.top_k(%v, k = 1) : tensor<f32> -> (tensor<f32>, tensor<i32>)
  return
}

// -----

func.func @large_k(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a k within the last axis}}
  %0:2 = chlo.top_k(%x, k = 5) : tensor<4xf32> -> (tensor<5xf32>, tensor<5xi32>)
  return
}

// -----

func.func @algorithm(%s: tensor<2xui64>) {
  // expected-error @+1 {{expected a known algorithm}}
  %0:2 = stablehlo.rng_bit_generator %s, algorithm = DICE : (tensor<2xui64>) -> (tensor<2xui64>, tensor<4xf32>)
  return
}

// -----

func.func @state(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a state of two 64-bit words, or three for Philox}}
  %0:2 = stablehlo.rng_bit_generator %x, algorithm = PHILOX : (tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>)
  return
}

// -----

func.func @hash_operands(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected 4 operands and 2 results}}
  %0 = stablehlo.custom_call @quant_peft.threefry2x32(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @hash_words(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected 32-bit words that broadcast to its results}}
  %0:2 = stablehlo.custom_call @quant_peft.threefry2x32(%v, %v, %v, %v)
      : (tensor<f32>, tensor<f32>, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
  return
}

// -----

func.func @branches(%x: tensor<4xf32>, %i: tensor<i32>) {
  // expected-error @+1 {{expected a scalar to choose by, and branches that fit its results}}
  %0 = "stablehlo.case"(%i) ({
    stablehlo.return %i : tensor<i32>
  }) : (tensor<i32>) -> tensor<4xf32>
  return
}

// -----

func.func @devices(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a model for one device}}
  %0 = "stablehlo.all_reduce"(%x) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %a : tensor<f32>
  }) {replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @parts(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a last axis with the parts of each wider element}}
  %0 = stablehlo.bitcast_convert %x : (tensor<4xf32>) -> tensor<f64>
  return
}

// -----

func.func @static_op(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a result of static shape}}
  %0 = stablehlo.iota dim = 0 : tensor<?xf32>
  return
}

// -----

func.func @shape_operand(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected 1 integers in operand 0}}
  %0 = stablehlo.dynamic_iota %x, dim = 0 : (tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @assertion(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected a boolean scalar and an error message}}
  stablehlo.custom_call @shape_assertion(%v) : (tensor<f32>) -> ()
  return
}

// -----

func.func @concatenation(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected operands of its result's rank}}
  %0 = stablehlo.concatenate %x, %v, dim = 0 : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @padding_type(%x: tensor<4xf32>, %v: tensor<i32>) {
  // expected-error @+1 {{expected operands of one type}}
  %0 = stablehlo.pad %x, %v, low = [0], high = [0], interior = [0] : (tensor<4xf32>, tensor<i32>) -> tensor<4xf32>
  return
}

// -----

func.func @scatter_operands(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected indices, and an operand and updates for each result}}
  %0 = "stablehlo.scatter"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @no_selection(%x: tensor<4xf32>, %v: tensor<f32>) {
  // expected-error @+1 {{expected two regions, and a source and a scalar that fit its operand}}
  %0 = "stablehlo.select_and_scatter"(%x, %x, %v) : (tensor<4xf32>, tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  return
}

// -----

func.func @sources(%x: tensor<4xi1>, %v: tensor<i1>) {
  // expected-error @+1 {{expected an element of its source for each window}}
  %0 = "stablehlo.select_and_scatter"(%x, %x, %v) ({
  ^bb0(%a: tensor<i1>, %b: tensor<i1>):
    stablehlo.return %a : tensor<i1>
  }, {
  ^bb0(%a: tensor<i1>, %b: tensor<i1>):
    stablehlo.return %a : tensor<i1>
  }) {window_dimensions = array<i64: 2>} : (tensor<4xi1>, tensor<4xi1>, tensor<i1>) -> tensor<4xi1>
  return
}

// -----

func.func @approximate(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected two results}}
  %0 = stablehlo.custom_call @ApproxTopK(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @approximate_without_k(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected an operand for k}}
  %0:2 = stablehlo.custom_call @stablehlo.dynamic_approx_top_k(%x) : (tensor<4xf32>) -> (tensor<?xf32>, tensor<?xi32>)
  return
}
