// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

#same = affine_map<(i, j) -> (i, j)>
func.func @read_before_wait(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-note@+1 {{the copy starts here}}
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // expected-error@+1 {{reads a buffer before the wait for its copy}}
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @write_before_wait(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-note@+1 {{the copy starts here}}
    tiled.copy_in %x at #same to %out : tensor<40x600xf32>, <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = arith.constant 0.0 : f32
        // expected-error@+1 {{writes a buffer before the wait for its copy}}
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @never_written(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // expected-error@+1 {{reads a buffer that nothing has written}}
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @wait_without_copy(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-error@+1 {{has no copy to wait for}}
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @copy_without_wait(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    // expected-error@+1 {{has no wait}}
    tiled.copy_out %out at #same : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @draw_before_seed(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 99999 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    %words = tiled.alloc 1 at 65536 : <8x128xi32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      // expected-error@+1 {{draws before any prng_seed of its tile}}
      tiled.prng_random_bits %words : <8x128xi32>
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @words_of_a_key(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      // expected-error@+1 {{needs 1 words, but got 2}}
      tiled.prng_seed pallas_2024 %word, %word
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @draw_of_floats(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.prng_seed pallas %word, %word
      // expected-error@+1 {{needs a buffer of [8, 128] i32, but got}}
      tiled.prng_random_bits %out : <16x256xf32>
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @strides(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 99999 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    %words = tiled.alloc 1 at 65536 : <8x128xi32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.prng_seed philox %word, %word
      // expected-error@+1 {{needs 2 strides after its position}}
      tiled.prng_random_bits %words at %top, %left : <8x128xi32>
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @over_budget(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{needs 65536 bytes of local memory, but has 65535}}
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65535 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @overlap(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    // expected-error@+1 {{is at 16384, inside a buffer that ends at 32768}}
    %out = tiled.alloc 2 at 16384 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @misaligned(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    // expected-error@+1 {{is at 32772, which is no multiple of 32}}
    %out = tiled.alloc 2 at 32772 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @tile_rank(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    // expected-error@+1 {{block [16, 256] has rank 2, but tile [128] has rank 1}}
    tiled.tiles [128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @tile_divides(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    // expected-error@+1 {{tile [8, 96] does not divide block [16, 256] on axis 1}}
    tiled.tiles [8, 96] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @coordinates(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      // expected-error@+1 {{needs a body that takes 2 indices}}
      tiled.compute {
      ^bb0(%row: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @block(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{needs a positive 32-bit block for each of at least 2 axes, but got [0, 256] for 2}}
  %y = tiled.grid [40, 600] block [0, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @order(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{needs an order that permutes 2 axes, but got [1, 1]}}
  %y = tiled.grid [40, 600] block [16, 256] order [1, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @sizes(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{needs a value for each dynamic extent}}
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<?x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @no_result(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{needs exactly one copy_out}}
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @revisited_block(%x: tensor<40x600xf32>, %word: i32) {
  // expected-error@+1 {{put axis 1 earlier in its order}}
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 zeroed : <1x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.keep_extreme %v, %out : <1x256xf32>
      }
    }
    tiled.copy_out %out at affine_map<(i, j) -> (0, j)> : <1x256xf32>
    tiled.wait %out : <1x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @signs(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        // expected-error@+1 {{cannot keep the sign along several axes}}
        tiled.keep_extreme signed %v, %out every [2, 2] : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @map_rank(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-error@+1 {{needs a map from 2 axes to 2}}
    tiled.copy_in %x at affine_map<(i, j) -> (i)> to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @map_result(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-error@+1 {{needs a constant within the array, or an axis of its own, for axis 1}}
    tiled.copy_in %x at affine_map<(i, j) -> (i, 600)> to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @unnamed_axis(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    // expected-error@+1 {{needs a buffer of extent 1 on axis 1, which its map leaves out}}
    tiled.copy_in %x at affine_map<(i, j) -> (i, 0)> to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @element(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xi32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    // expected-error@+1 {{cannot copy between}}
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @buffer_rank(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    %flat = tiled.alloc 1 at 65536 : <8xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%i: index, %j: index):
        // expected-error@+1 {{needs a buffer of the grid's rank, 2}}
        %u = tiled.load %flat : <8xf32> }
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @groups(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // expected-error@+1 {{needs whole tiles of [8, 128] in}}
        %v = tiled.load %in every [3, 1] : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @divisors(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // expected-error@+1 {{needs 2 positive divisors}}
        %v = tiled.load %in every [0, 1] : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @gather(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      tiled.compute {
      ^bb0(%row: index, %column: index):
        // expected-error@+1 {{needs one position for a whole tile}}
        %v = tensor.extract %x[%row, %left] : tensor<40x600xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @foreign_op(%x: tensor<40x600xf32>, %word: i32) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    %in = tiled.alloc 2 at 0 : <16x256xf32>
    %out = tiled.alloc 2 at 32768 : <16x256xf32>
    tiled.copy_in %x at #same to %in : tensor<40x600xf32>, <16x256xf32>
    tiled.wait %in : <16x256xf32>
    tiled.tiles [8, 128] {
    ^bb0(%top: index, %left: index):
      // expected-error@+1 {{cannot stand here in a grid}}
      %t = tensor.empty() : tensor<4xf32>
      tiled.compute {
      ^bb0(%row: index, %column: index):
        %v = tiled.load %in : <16x256xf32>
        tiled.store %v, %out : <16x256xf32>
      }
    }
    tiled.copy_out %out at #same : <16x256xf32>
    tiled.wait %out : <16x256xf32>
  }
  return
}

// -----

#same = affine_map<(i, j) -> (i, j)>
func.func @foreign_buffer(%out: !tiled.buffer<16x256xf32>) {
  %y = tiled.grid [40, 600] block [16, 256] order [0, 1] memory 65536 align 32 -> tensor<40x600xf32> {
    // expected-error@+1 {{needs a buffer that its grid allocates}}
    tiled.copy_out %out at #same : <16x256xf32>
  }
  return
}

// -----

// expected-error@+1 {{a buffer needs 1 to 2^48 numbers of up to 64 bits}}
func.func private @empty(!tiled.buffer<0x8xf32>)
