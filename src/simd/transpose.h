/* vec_transpose, from an instruction set's zips: 4 x 4 inside each block, and then the blocks. */

VEC_INLINE void vec_transpose(vec v[VEC_LANES]) {
    vec blocks[4][VEC_LANES / 4];
    UNROLLED_FOR (int b = 0; b < VEC_LANES / 4; b++)
        UNROLLED_FOR (int i = 0; i < 4; i++)
            blocks[i][b] = vec_zip64(vec_zip32(v[4 * b], v[4 * b + 1], i / 2),
                                     vec_zip32(v[4 * b + 2], v[4 * b + 3], i / 2), i % 2);
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        vec_transpose_blocks(blocks[i]);
        UNROLLED_FOR (int b = 0; b < VEC_LANES / 4; b++) v[4 * b + i] = blocks[i][b];
    }
}
