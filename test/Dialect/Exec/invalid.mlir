// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{group 0 must lie between 1 and the depth 8}}
#depth = #exec.depth<8 by 0>

// -----

// expected-error @+1 {{group 9 must lie between 1 and the depth 8}}
#depth = #exec.depth<8 by 9>

// -----

// expected-error @+1 {{panels need batches, columns, and a scheme or f32, f16 or bf16}}
#panels = #exec.panels<batches = 1, columns = 0, depth = <8 by 8>, content = f32>

// -----

// expected-error @+1 {{panels need batches, columns, and a scheme or f32, f16 or bf16}}
#panels = #exec.panels<batches = 1, columns = 1, depth = <8 by 8>, content = f64>

// -----

// expected-error @+1 {{tiles need batches, a height, and f32 or whole blocks of i8}}
#tiles = #exec.tiles<batches = 1, height = 0, depth = <8 by 8>, type = f32>

// -----

// expected-error @+1 {{tiles need batches, a height, and f32 or whole blocks of i8}}
#tiles = #exec.tiles<batches = 1, height = 4, depth = <64 by 16>, type = i8>

// -----

func.func @pack_order(%w: tensor<32x16xf32>) {
  // expected-error @+1 {{has operands or an order that do not fit its panels}}
  %0 = exec.pack %w {order = array<i64: 1, 1>, panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>} : (tensor<32x16xf32>) -> tensor<2048xi8>
  return
}

// -----

func.func @pack_floats_with_scale(%w: tensor<32x16xf32>) {
  // expected-error @+1 {{has operands or an order that do not fit its panels}}
  %0 = exec.pack %w, %w {order = array<i64: 1, 0>, panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>} : (tensor<32x16xf32>, tensor<32x16xf32>) -> tensor<2048xi8>
  return
}

// -----

func.func @pack_size(%w: tensor<32x16xf32>) {
  // expected-error @+1 {{has panels of 2048 bytes in 'tensor<512xi8>'}}
  %0 = exec.pack %w {order = array<i64: 1, 0>, panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>} : (tensor<32x16xf32>) -> tensor<512xi8>
  return
}

// -----

func.func @unpack_type(%p: tensor<2048xi8>) {
  // expected-error @+1 {{must return 'tensor<1x16x32xf32>'}}
  %0 = exec.unpack %p {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>} : (tensor<2048xi8>) -> tensor<16x32xf32>
  return
}

// -----

func.func @row_bytes(%x: tensor<3x32xf32>) {
  // expected-error @+1 {{has rows of 128 bytes in 'tensor<3x32xi8>'}}
  %0 = exec.tile_rows %x {tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = f32>} : (tensor<3x32xf32>) -> tensor<3x32xi8>
  return
}

// -----

func.func @row_values(%x: tensor<3x31xf32>) {
  // expected-error @+1 {{has rows of 32 values in 'tensor<3x31xf32>'}}
  %0 = exec.tile_rows %x {tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = f32>} : (tensor<3x31xf32>) -> tensor<3x128xi8>
  return
}

// -----

func.func @codes_times_floats(%r: tensor<3x40xi8>, %p: tensor<2048xi8>) {
  // expected-error @+1 {{has tiles that do not fit its panels}}
  %0 = exec.matmul %r, %p {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>,
      tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = i8>} : (tensor<3x40xi8>, tensor<2048xi8>) -> tensor<3x16xf32>
  return
}

// -----

func.func @transposed_floats(%r: tensor<3x128xi8>, %p: tensor<2048xi8>) {
  // expected-error @+1 {{can only transpose panels of codes, in groups of whole chunks}}
  %0 = exec.matmul %r, %p {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>, transposed,
      tiles = #exec.tiles<batches = 1, height = 6, depth = <16 by 16>, type = f32>} : (tensor<3x128xi8>, tensor<2048xi8>) -> tensor<3x32xf32>
  return
}

// -----

func.func @matmul_columns(%r: tensor<3x128xi8>, %p: tensor<2048xi8>) {
  // expected-error @+1 {{has rows of 16 values in 'tensor<3x8xf32>'}}
  %0 = exec.matmul %r, %p {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>,
      tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = f32>} : (tensor<3x128xi8>, tensor<2048xi8>) -> tensor<3x8xf32>
  return
}

// -----

// expected-error @+1 {{must yield one tensor of static shape}}
exec.global @scalar at 0 {
  %0 = arith.constant 1.0 : f32
  exec.yield %0 : f32
}

// -----

func.func @constant() {
  // expected-error @+1 {{refers to @constant, which is no global}}
  %0 = exec.constant @constant : tensor<4xf32>
  return
}

// -----

// expected-error @+1 {{needs attributes for each input and result}}
exec.entry @main (tensor<f32>) -> () attributes {input_attrs = [], result_attrs = []}
sizes { exec.yield } body { exec.yield }

// -----

// expected-error @+1 {{must size with 0 extents in and 1 out}}
exec.entry @main () -> () attributes {input_attrs = [], result_attrs = []}
sizes { exec.yield } body { exec.yield }

// -----

// expected-error @+1 {{must have a body that takes '!exec.buffer'}}
exec.entry @main (tensor<f32>) -> () attributes {input_attrs = [{}], result_attrs = []} sizes {
  %0 = arith.constant 0 : index
  exec.yield %0 : index
} body { exec.yield }

// -----

func.func @launch(%out: !exec.buffer) {
  // expected-error @+1 {{refers to @missing, which is no kernel}}
  exec.launch @missing() -> %out
  return
}

// -----

func.func private @kernel(index, tensor<?xf32>) -> tensor<?xf32>

func.func @launch_operands(%in: !exec.buffer, %out: !exec.buffer, %n: index) {
  // expected-error @+1 {{must pass 1 inputs and 2 extents}}
  exec.launch @kernel(%in) -> %out extents [%n]
  return
}

// -----

#panels = #exec.panels<batches = 1, columns = 16, depth = <64 by 32>, content = #quant_peft.scheme<q4_0>>
func.func @pack_scale(%codes: tensor<64x16xi4>, %scale: tensor<7xf16>) {
  // expected-error @+1 {{does not broadcast to 'tensor<2x16xf16>'}}
  %0 = exec.pack %codes, %scale {order = array<i64: 1, 0>, panels = #panels}
      : (tensor<64x16xi4>, tensor<7xf16>) -> tensor<576xi8>
  return
}

// -----

func.func @scatter_axis(%x: tensor<4xf32>, %i: tensor<4xindex>) {
  // expected-error @+1 {{has axis 1 outside its rank}}
  %0 = exec.scatter %x into %x at %i axis 1 {
  ^bb0(%old: f32, %new: f32):
    exec.yield %new : f32
  } : tensor<4xf32>, tensor<4xf32>, tensor<4xindex>
  return
}

// -----

func.func @scatter_arguments(%x: tensor<4xf32>, %i: tensor<4xindex>) {
  // expected-error @+1 {{needs region 0 to take 'f32', 'f32' and end in exec.yield}}
  %0 = exec.scatter %x into %x at %i axis 0 {
  ^bb0(%old: f32):
    exec.yield %old : f32
  } : tensor<4xf32>, tensor<4xf32>, tensor<4xindex>
  return
}

// -----

func.func @histogram_rows(%x: tensor<9xi32>, %on: i1) {
  // expected-error @+1 {{needs a row for each piece, and a static count of bins}}
  %0 = exec.histogram %x by 4 if %on : tensor<9xi32> -> tensor<2x8xi32>
  return
}

// -----

func.func @group_axes(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs ascending axes within its rank}}
  %0 = exec.map_groups %x along [1] : tensor<4xf32> -> tensor<1xf32> prepare {
  ^bb0(%extreme: f32):
    exec.yield %extreme : f32
  }
  return
}

// -----

func.func @group_shape(%x: tensor<4xf32>) {
  // expected-error @+1 {{must return 'tensor<2xf32>'}}
  %0 = exec.map_groups %x along [0] by 3 : tensor<4xf32> -> tensor<1xf32> prepare {
  ^bb0(%extreme: f32):
    exec.yield %extreme : f32
  }
  return
}

// -----

func.func @group_element(%x: tensor<4xf32>) {
  // expected-error @+1 {{yields 'f32', expected 'f16'}}
  %0 = exec.map_groups %x along [0] : tensor<4xf32> -> tensor<1xf16> prepare {
  ^bb0(%extreme: f32):
    exec.yield %extreme : f32
  }
  return
}

// -----

func.func private @kernel() -> tensor<f32>

func.func @first_beside(%buffer: !exec.buffer) {
  // expected-error @+1 {{has no launch to be beside}}
  exec.launch beside @kernel() -> %buffer
  return
}

// -----

func.func private @kernel() -> tensor<f32>

func.func @surplus_message(%buffer: !exec.buffer) {
  // expected-error @+1 {{must have messages for 0 checks}}
  exec.launch @kernel() -> %buffer checks ["unused"]
  return
}

// -----

func.func @draw_unit(%key: i64) {
  // expected-error @+1 {{needs a unit, any block and sizes that suit 'tensor<4x4xi32>'}}
  %0 = exec.draw threefry unit [0, 2] : tensor<4x4xi32> {
  ^bb0(%i: index, %j: index):
    exec.yield %key : i64
  }
  return
}

// -----

func.func @draw_key(%key: i32) {
  // expected-error @+1 {{needs a region from 1 indices to an i64}}
  %0 = exec.draw threefry unit [0] : tensor<4xi32> {
  ^bb0(%i: index):
    exec.yield %key : i32
  }
  return
}

// -----

func.func @short_windows(%r: tensor<3x31xf32>, %p: tensor<2048xi8>) {
  // expected-error @+1 {{needs windows of 32 f32 values}}
  %0 = exec.matmul %r, %p {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>,
      tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = f32>, windows} : (tensor<3x31xf32>, tensor<2048xi8>) -> tensor<3x16xf32>
  return
}

// -----

func.func @take(%table: tensor<9x4xf32>, %ids: tensor<5xi32>) {
  // expected-error @+1 {{needs a result with a row of the table for each id}}
  %0 = exec.take %table[%ids] : (tensor<9x4xf32>, tensor<5xi32>) -> tensor<4x4xf32>
  return
}

// -----

!t = tensor<4x8xf32>
func.func @query_gradient(%x: !t) {
  // expected-error @+1 {{needs its result to be 'tensor<4x12xf32>'}}
  %d = exec.query_gradient %x, %x, %x scale 1.0 gave %x cotangent %x : (!t, !t, !t, !t, !t) -> !t
  return
}

// -----

!t = tensor<4x8xf32>
func.func @key_gradient(%x: !t) {
  // expected-error @+1 {{needs its statistics to be 'tensor<4x4xf32>'}}
  %d = exec.key_gradient %x, %x, %x scale 1.0 statistics %x cotangent %x
      : (!t, !t, !t, !t, !t) -> tensor<4x16xf32>
  return
}

// -----

!t = tensor<1x1x1x1xf32>
!g = tensor<1x1x1x1x1xf32>
func.func @recurrence(%length: index, %x: !t, %g: !g) {
  // expected-error @+1 {{needs a depth of at most 512, and the result 'tensor<1x1x2x1xf32>'}}
  %y = exec.recurrence %length, %x, %x, %x, %g, %x : (index, !t, !t, !t, !g, !t) -> !t
  return
}

// -----

func.func @experts(%r: tensor<3x128xi8>, %p: tensor<2048xi8>, %e: tensor<3x2xi32>) {
  // expected-error @+1 {{has experts that do not fit its rows and its result}}
  %0 = exec.matmul %r, %p, %e {panels = #exec.panels<batches = 1, columns = 16, depth = <32 by 32>, content = f32>,
      tiles = #exec.tiles<batches = 1, height = 6, depth = <32 by 32>, type = f32>}
      : (tensor<3x128xi8>, tensor<2048xi8>, tensor<3x2xi32>) -> tensor<3x16xf32>
  return
}
