// Copy and cast, get_rows and set_rows.
#include "params/rows.h"
#include "rows.cuh"
#include "store_blocks.cuh"
#include "values.cuh"

// The rows that a thread reads and writes. An index outside its table leaves that one zero.
struct Route {
    uint64_t from, to;
};

INLINE Route route(const CopyParams& p) {
    if (my_row() >= p.extent.rows) return {};
    const RowIndex index = row_index(my_row(), p.extent.n1, p.extent.n2);
    Route rows = {row_of(p.from.rows, index), row_of(p.to.rows, index)};
    if (p.gather || p.scatter) {
        const uint64_t list = repeated_row_of(p.indices, {index.i2, index.i3, 0});
        const uint32_t row = row_named(p.indices.type, list, index.i1, p.first_row, p.table_rows);
        if (p.gather) rows.from = row == NO_ROW ? 0 : row_of(p.from.rows, row, index.i2, index.i3);
        else rows.to = row == NO_ROW ? 0 : row_of(p.to.rows, row, index.i2, index.i3);
    }
    return rows;
}

template <class Piece> INLINE void copy_pieces(const CopyParams& p, const Route& rows) {
    EACH_VALUE(i, p.extent.len) {
        *at<Piece>(rows.to + i * p.to_step) = rows.from ? *at<const Piece>(rows.from + i * p.from_step) : Piece{};
    }
}

KERNEL void copy_bytes(const CopyParams p) {
    const Route rows = route(p);
    if (!rows.to) return;
    if (p.width == 16) copy_pieces<uint4>(p, rows);
    else if (p.width == 8) copy_pieces<uint2>(p, rows);
    else if (p.width == 4) copy_pieces<uint32_t>(p, rows);
    else if (p.width == 2) copy_pieces<uint16_t>(p, rows);
    else copy_pieces<uint8_t>(p, rows);
}

INLINE bool is_integer(uint32_t type) { return type >= TYPE_I8 && type <= TYPE_I64; }

INLINE int64_t load_integer(uint32_t type, uint64_t address) {
    if (type == TYPE_I8) return *at<const int8_t>(address);
    if (type == TYPE_I16) return *at<const int16_t>(address);
    return type == TYPE_I32 ? *at<const int32_t>(address) : *at<const int64_t>(address);
}

INLINE void store_integer(uint32_t type, uint64_t address, int64_t value) {
    if (type == TYPE_I8) *at<int8_t>(address) = value;
    else if (type == TYPE_I16) *at<int16_t>(address) = value;
    else if (type == TYPE_I32) *at<int32_t>(address) = value;
    else *at<int64_t>(address) = value;
}

// Rounds towards zero and saturates, with NaN as zero.
INLINE int64_t to_integer(uint32_t type, float value) {
    if (value != value) return 0;
    const long long greatest = 0x7fffffffffffffff >> (64 - (8 << (type - TYPE_I8)));
    return max(-greatest - 1, min(greatest, __float2ll_rz(value)));
}

// From any type to a float, an integer, q8_0 or q4_0.
KERNEL void convert(const CopyParams p) {
    const Route rows = route(p);
    if (!rows.to) return;
    const uint32_t from_type = p.from.type, to_type = p.to.type;
#pragma unroll 1
    EACH_VALUE(i, p.extent.len) {
        const uint64_t from = rows.from + i * p.from_step, to = rows.to + i * p.to_step;
        float value = 0.0f;
        if (rows.from && is_integer(from_type)) {
            const int64_t integer = load_integer(from_type, from);
            if (is_integer(to_type)) {
                store_integer(to_type, to, integer);
                continue;
            }
            value = integer;
        } else if (rows.from) {
            value = from_type <= TYPE_BF16 ? load_float(from_type, from)
                                           : load_value(from_type, p.from.packed, rows.from, p.extent.len, i);
        }
        if (to_type <= TYPE_BF16) store_value(to_type, to, value, p.scatter);
        else if (to_type == TYPE_Q8_0) store_q8_0(rows.to, i, value, p.scatter);
        else if (to_type == TYPE_Q4_0) store_q4_0(rows.to, i, value, p.scatter);
        else store_integer(to_type, to, to_integer(to_type, value));
    }
}
