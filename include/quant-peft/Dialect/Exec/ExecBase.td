//===- ExecBase.td - Dialect, type and layouts -------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD
#define QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::mlir::quant_peft::exec";
  let summary = "The plan: packed data, kernels, buffers and launches";
  let description = [{
    What a model becomes between the `quant_peft` dialect and machine code. It
    is internal to the compiler, and may change in any release.
  }];
  let dependentDialects = ["::mlir::quant_peft::QuantPeftDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def Exec_BufferType : TypeDef<Exec_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "the address of some bytes";
}

def Exec_DepthAttr : AttrDef<Exec_Dialect, "Depth"> {
  let mnemonic = "depth";
  let summary = "How a contraction is split into groups and padded";
  let description = [{
    Both operands of a matmul store `size` values in groups of `group`, each
    padded with zeros to whole blocks of 32 or, where a group is no multiple of
    that, to whole chunks of 8. A *slot* is a position after padding.
  }];
  let parameters = (ins "int64_t":$size, "int64_t":$group);
  let assemblyFormat = "`<` $size `by` $group `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t chunk = 8;
    static constexpr int64_t block = 32;

    bool hasWholeBlocks() const {
      return getGroup() == getSize() || getGroup() % block == 0;
    }
    /// The same slots as one group, if they have no gaps.
    DepthAttr mergeGroups() const {
      return hasWholeBlocks() ? get(getContext(), getSize(), getSize()) : *this;
    }
    int64_t getNumGroups() const;
    int64_t getLastGroupSize() const;
    /// The slots that `count` values take.
    int64_t pad(int64_t count) const;
    int64_t getSlotsPerGroup() const { return pad(getGroup()); }
    int64_t getNumSlots() const;
    /// The padding of `#exec.fragments`. A row is made of 16-byte pieces there.
    int64_t getFragmentSlotsPerGroup() const;
    int64_t getFragmentSlotsPerRow() const;
  }];
}

def Exec_PackedLayout : AttrInterface<"PackedLayout"> {
  let cppNamespace = "::mlir::quant_peft::exec";
  let description = "How a target lays out a matmul's right operand.";
  let methods = [
    InterfaceMethod<"", "int64_t", "getBatches">,
    InterfaceMethod<"", "int64_t", "getColumns">,
    InterfaceMethod<"Untyped, since the interface precedes the attributes.", "::mlir::Attribute",
                    "getAnyDepth", (ins), "return $_attr.getDepth();">,
    InterfaceMethod<"Null for floats.", "::mlir::quant_peft::SchemeAttr", "getScheme">,
    InterfaceMethod<"", "::mlir::Type", "getElementType">,
    InterfaceMethod<"", "int64_t", "getByteSize">,
    InterfaceMethod<"What `exec.pack` returns.", "::mlir::RankedTensorType", "getPackedType">
  ];
  let extraClassDeclaration = "DepthAttr getDepth() const;";
}

def Exec_PanelsAttr : AttrDef<Exec_Dialect, "Panels", [Exec_PackedLayout]> {
  let mnemonic = "panels";
  let summary = "A matmul's right operand, packed for vectors of columns";
  let description = [{
    Each batch is cut into panels of 16 columns, the last one padded. A panel
    holds its groups in order: 16 scales and any 16 offsets, if `content` is a
    scheme, and then the group's slots. Floats take one row of 16 per slot. Codes take rows of 16
    32-bit words, one word per column, with consecutive slots in consecutive
    bytes; 4-bit codes are stored plus 8, and fill the low nibbles before the
    high ones. So a vector lane is a column, as `pmaddubsw` and `sdot` want.

    Codes of other widths are stored unsigned too, split into `BitPlane`s. With
    block scales a group has only its slots, and a *header* precedes the groups of
    each block. That has, for the scale and then for any minimum, 16 floats and
    the multipliers, which are made unsigned and stored like codes.

    The packer and the kernel generators both take their offsets from here.
  }];
  let parameters = (ins "int64_t":$batches, "int64_t":$columns, "DepthAttr":$depth,
                        "Attribute":$content);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t width = BitPlane::columns;
    static constexpr int64_t wordRowBytes = width * 4;
    static constexpr int nibbleBias = 8;

    /// Null if the panels hold floats.
    SchemeAttr getScheme() const { return llvm::dyn_cast<SchemeAttr>(getContent()); }
    Type getElementType() const;
    /// What is added to a code. Bytes stay in two's complement.
    int64_t getCodeBias() const {
      return getScheme().getBits() == 8 ? 0 : -getScheme().getMinCode();
    }
    /// For nibbles and bytes: their number in a word, and where one starts.
    int64_t getSlotsPerWord() const { return 32 / getScheme().getBits(); }
    template <typename Index>
    static Index getBitOffset(Index slot, int64_t slotsPerWord) {
      return slot % 4 * 8 + slot % slotsPerWord / 4 * 4;
    }

    /// Whether they hold codes, and each chunk of slots is a chunk of the depth.
    bool canBeTransposed() const {
      return getScheme() && (getDepth().hasWholeBlocks() || getDepth().getGroup() % DepthAttr::chunk == 0);
    }
    /// Panels of f32 with columns and depth exchanged.
    PanelsAttr transpose() const;

    int64_t getPanelsPerBatch() const;
    /// The bytes of a group's scales with their offsets, and of the scales alone.
    int64_t getScaleBytes() const;
    int64_t getScalePartBytes() const { return getScaleBytes() / getScheme().getNumGroupParts(); }
    int64_t getBytesPerSlot() const;
    int64_t getChunkBytes() const { return DepthAttr::chunk * getBytesPerSlot(); }
    int64_t getGroupBytes() const;
    int64_t getNumBlocks() const;
    int64_t getGroupsPerBlock() const { return getScheme().getValue().getBlockScales().groups; }
    /// The bytes of a header, of its part for the scales alone, and those that
    /// the last header lacks.
    int64_t getHeaderBytes() const { return getHeaderPartBytes() * getScheme().getNumGroupParts(); }
    int64_t getHeaderPartBytes() const;
    int64_t getSparedBytes() const;
    int64_t getBlockBytes() const { return getHeaderBytes() + getGroupsPerBlock() * getGroupBytes(); }
    template <typename Index>
    Index getHeaderOffset(Index block, int64_t part) const {
      return block * getBlockBytes() + part * getHeaderPartBytes();
    }
    template <typename Index>
    Index getGroupOffset(Index group) const {
      if (!getNumBlocks())
        return group * getGroupBytes();
      Index headers = group / getGroupsPerBlock() + 1,
            offset = group * getGroupBytes() + headers * getHeaderBytes();
      return getSparedBytes() ? offset - headers / getNumBlocks() * getSparedBytes() : offset;
    }
    /// Where a chunk of multipliers starts in a part of a header.
    template <typename Index>
    Index getMultipliersOffset(Index chunk) const {
      return chunk * (width * getScheme().getValue().getBlockScales().bits) +
             width * getScheme().getScaleType().getWidth() / 8;
    }
    int64_t getPanelBytes() const;
    int64_t getByteSize() const;
    RankedTensorType getPackedType() const;
  }];
}

def Exec_FragmentsAttr : AttrDef<Exec_Dialect, "Fragments", [Exec_PackedLayout]> {
  let mnemonic = "fragments";
  let summary = "The packed layout of quantized weights for tensor cores";
  let description = [{
    Here a group is padded to whole *tiles* of 16 slots, and the depth to whole
    *slabs* of 128. Each batch holds its slabs in order, and each slab one
    *record* per panel of 16 columns, so that any block of threads finds its part
    of a slab in one piece.

    A record starts with codes, made unsigned. Each half of the slab has their
    `BitPlane`s in turn, such that one load gives a thread its registers of the A
    operand of `mma` or `wgmma` for several tiles. Then come 16 scales and any 16
    offsets per *segment*, which is the longest stretch of a slab that never
    straddles groups. If there is only one group and no offset, the scales follow
    all records instead.

    With block scales, a record has its block's floats once, in place of the
    scales. The multipliers follow, for each half and part, as 8 strings of bits
    whose bytes are interleaved. String `n` has the fields of the columns `n` and
    `n + 8`, segment by segment.

    The packers and the kernel generators all take their offsets from here.
  }];
  let parameters = (ins "int64_t":$batches, "int64_t":$columns, "DepthAttr":$depth,
                        "SchemeAttr":$scheme);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t width = 16, tileSlots = 16, halfSlots = 64, slabSlots = 128;
    static constexpr int64_t threads = 32, strings = 8;
    /// What a slab takes of a row of activations, or of each of its three parts.
    static constexpr int64_t rowBytesPerSlab = 2 * slabSlots;

    static bool canHold(SchemeAttr scheme, DepthAttr depth);

    Type getElementType() const { return getScheme().getCodeType(); }
    int64_t getBits() const { return getScheme().getBits(); }
    int64_t getCodeBias() const { return -getScheme().getMinCode(); }
    bool hasOneGroup() const { return getDepth().getNumGroups() == 1; }
    bool hasScalesAtEnd() const { return hasOneGroup() && !getScheme().hasOffsets(); }
    int64_t getSlotsPerGroup() const { return getDepth().getFragmentSlotsPerGroup(); }
    int64_t getSlotsPerSegment() const;
    int64_t getSlotsPerRow() const { return getDepth().getFragmentSlotsPerRow(); }
    int64_t getNumSlabs() const;
    /// Whether the integer tensor cores can multiply these codes by int8 rows.
    bool takesBytes() const;
    int64_t getPanelsPerBatch() const;

    /// The bytes of a record's codes, of 16 scales with their offsets, of those
    /// scales alone, of the multipliers of one half and part, and of a whole record.
    int64_t getCodeBytes() const { return width * slabSlots * getBits() / 8; }
    int64_t getScaleBytes() const;
    int64_t getScalePartBytes() const { return getScaleBytes() / getScheme().getNumGroupParts(); }
    int64_t getMultiplierBytes() const;
    int64_t getRecordBytes() const;
    int64_t getByteSize() const;
    RankedTensorType getPackedType() const;

    template <typename Index>
    Index getRecordOffset(Index batch, Index slab, Index panel) const {
      return ((batch * getNumSlabs() + slab) * getPanelsPerBatch() + panel) * getRecordBytes();
    }
    /// Of the 16 scales that apply to a slot of a slab.
    template <typename Index>
    Index getScalesOffset(Index batch, Index slab, Index panel, Index slot) const {
      if (hasScalesAtEnd())
        return (batch * getPanelsPerBatch() + panel) * getScaleBytes() +
               getRecordOffset<int64_t>(getBatches(), 0, 0);
      return getRecordOffset(batch, slab, panel) + getCodeBytes() +
             slot / getSlotsPerScale() * getScaleBytes();
    }
    /// The slots of a slab that the same floats apply to.
    int64_t getSlotsPerScale() const {
      return getScheme().hasBlockScales() ? slabSlots : getSlotsPerSegment();
    }
    int64_t getMultiplierBits() const { return getScheme().getValue().getBlockScales().bits; }
    /// Within a record.
    template <typename Index>
    Index getMultipliersOffset(Index half, int64_t part) const {
      return (half * getScheme().getNumGroupParts() + part) * getMultiplierBytes() +
             (getCodeBytes() + getScaleBytes());
    }
    /// The number of a multiplier within its string.
    template <typename Index>
    Index getMultiplierPlace(Index column, Index slot) const {
      return slot % halfSlots / getSlotsPerSegment() * 2 + column / strings;
    }
    /// The place among those of a panel's column. A thread's two are adjacent.
    template <typename Index>
    static Index getScalePlace(Index column) { return column % 8 * 2 + column / 8; }
    template <typename Index>
    static Index getScaleColumn(Index place) { return place % 2 * 8 + place / 2; }

    /// The consecutive words of a plane that a thread loads at once.
    static int64_t getRun(const BitPlane &plane) { return std::min<int64_t>(plane.bits, 4); }
    int64_t getWordsPerHalf() const { return threads * getBits(); }
    /// The word of a record, and the bit in it, at which a plane of a code starts.
    template <typename Index>
    std::pair<Index, Index> locate(const BitPlane &plane, Index column, Index slot) const {
      int64_t perWord = 16 / plane.bits, run = getRun(plane);
      Index thread = column % 8 * 4 + slot % 8 / 2, reg = slot % halfSlots / 8 * 2 + column / 8,
            word = reg / perWord, own = (word / run * threads + thread) * run + word % run;
      return {slot / halfSlots * getWordsPerHalf() + own + threads * plane.firstBit,
              reg % perWord * plane.bits + slot % 2 * 16};
    }
    /// The inverse of locate() for a word of the first half, counted from the
    /// start of its plane: the column and the slot.
    template <typename Index>
    static std::pair<Index, Index> identify(const BitPlane &plane, Index word, int64_t bit) {
      int64_t run = getRun(plane);
      Index thread = word / run % threads, own = word / (run * threads) * run + word % run,
            reg = own * (16 / plane.bits) + bit % 16 / plane.bits;
      return {reg % 2 * 8 + thread / 4, reg / 2 * 8 + thread % 4 * 2 + bit / 16};
    }
  }];
}

def Exec_TilesAttr : AttrDef<Exec_Dialect, "Tiles"> {
  let mnemonic = "tiles";
  let summary = "The packed layout of a matmul's left operand";
  let description = [{
    The rows of each batch are cut into tiles of `height`; the last may have
    fewer. A tile interleaves its rows one *record* at a time. An `f32` record
    is a chunk of 8 values. An `i8` record is a block of 32 codes, their `f32`
    step, and -8 times their sum, which cancels the bias of 4-bit weights. That
    is an `i32`, or two `i16` halves on a CPU that sums in those. For weights in
    groups of 16, a record has two such `corrections`, one for each group.
  }];
  let parameters = (ins "int64_t":$batches, "int64_t":$height, "DepthAttr":$depth,
                        "Type":$type, DefaultValuedParameter<"int64_t", "1">:$corrections);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t stepOffset = DepthAttr::block;

    /// The tiles of `type` that `layout` is multiplied by. Layers share their
    /// rows, however each one's weights are grouped, if that is possible.
    static TilesAttr fit(PackedLayout layout, int64_t height, Type type);

    int64_t getSlotsPerCorrection() const { return DepthAttr::block / getCorrections(); }
    int64_t getCorrectionOffset(int64_t slot) const {
      return stepOffset + 4 + slot / getSlotsPerCorrection() * 4;
    }

    bool isQuantized() const { return getType().isInteger(8); }
    int64_t getSlotsPerRecord() const {
      return isQuantized() ? DepthAttr::block : DepthAttr::chunk;
    }
    int64_t getRecordBytes() const {
      return isQuantized() ? getCorrectionOffset(DepthAttr::block) : DepthAttr::chunk * 4;
    }
    int64_t getRecordsPerRow() const {
      return getDepth().getNumSlots() / getSlotsPerRecord();
    }
    int64_t getRowBytes() const { return getRecordsPerRow() * getRecordBytes(); }
  }];
}

#endif // QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD
