// Stores each tile of circular buffer 16 in the output.
#include "api/dataflow/dataflow_api.h"

void kernel_main() {
    constexpr uint32_t sums = 16;
    const uint32_t tiles = get_arg_val<uint32_t>(0);
    const auto total = TensorAccessor(TensorAccessorArgs<0>(), get_arg_val<uint32_t>(1));

    for (uint32_t tile = 0; tile < tiles; ++tile) {
        cb_wait_front(sums, 1);
        noc_async_write_page(tile, total, get_read_ptr(sums));
        noc_async_write_barrier();
        cb_pop_front(sums, 1);
    }
}
