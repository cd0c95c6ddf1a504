/* One instruction set's table of kernels. */
#include "kernels/isa/codes.h"

const wh_kernels KERNEL(kernels) = {
#ifdef VEC_BF16_DOT
    .bf16_dot = true,
    .round_operand = KERNEL(round_operand),
#endif
    .block_rows = 6,
    .input_code_bytes = CODE_BYTES,
    .convert = KERNEL(convert),
    .pack_columns = KERNEL(pack_columns),
    .pack_depths = KERNEL(pack_depths),
    .multiply = KERNEL(multiply),
    .claim = KERNEL(claim),
    .encode_weights = KERNEL(encode_weights),
    .decode_weights = KERNEL(decode_weights),
    .encode_inputs = KERNEL(encode_inputs),
    .attend = KERNEL(attend),
    .fold = KERNEL(fold),
    .finish = KERNEL(finish),
    .begin_band = KERNEL(begin_band),
    .band_tile = KERNEL(band_tile),
    .end_band = KERNEL(end_band),
    .add = KERNEL(add),
    .normalize = KERNEL(normalize),
    .activate = KERNEL(activate),
    .rotate = KERNEL(rotate),
    .logits = &KERNEL(logit_kernels),
    .only_multiply = KERNEL(only_multiply),
    .only_read = KERNEL(only_read),
};
