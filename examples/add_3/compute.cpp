// Adds one tile from each of circular buffers 0, 1 and 2 in the float32 registers, and packs the sum into 16.
#include "api/compute/common.h"
#include "api/compute/eltwise_binary_sfpu.h"
#include "api/compute/eltwise_unary/eltwise_unary.h"
#include "api/compute/tile_move_copy.h"

void kernel_main() {
    constexpr uint32_t operands = 3, sums = 16;
    const uint32_t tiles = get_arg_val<uint32_t>(0);

    init_sfpu(0, sums);
    for (uint32_t tile = 0; tile < tiles; ++tile) {
        tile_regs_acquire();
        for (uint32_t operand = 0; operand < operands; ++operand) {
            cb_wait_front(operand, 1);
            copy_tile_init(operand);
            copy_tile(operand, 0, operand);  // to the register of the same number
            cb_pop_front(operand, 1);
        }
        add_binary_tile_init();
        add_binary_tile(0, 1, 0);
        add_binary_tile(0, 2, 0);
        tile_regs_commit();

        cb_reserve_back(sums, 1);
        tile_regs_wait();
        pack_tile(0, sums);
        tile_regs_release();
        cb_push_back(sums, 1);
    }
}
