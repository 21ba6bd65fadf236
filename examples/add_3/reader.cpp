// Feeds the tiles of a, b and c into circular buffers 0, 1 and 2.
#include "api/dataflow/dataflow_api.h"

template <typename Accessor>
inline void read_tile(const Accessor& tensor, uint32_t tile, uint32_t buffer) {
    cb_reserve_back(buffer, 1);
    noc_async_read_page(tile, tensor, get_write_ptr(buffer));
    noc_async_read_barrier();
    cb_push_back(buffer, 1);
}

void kernel_main() {
    const uint32_t tiles = get_arg_val<uint32_t>(0);
    constexpr auto a_layout = TensorAccessorArgs<0>();
    constexpr auto b_layout = TensorAccessorArgs<a_layout.next_compile_time_args_offset()>();
    constexpr auto c_layout = TensorAccessorArgs<b_layout.next_compile_time_args_offset()>();
    const auto a = TensorAccessor(a_layout, get_arg_val<uint32_t>(1));
    const auto b = TensorAccessor(b_layout, get_arg_val<uint32_t>(2));
    const auto c = TensorAccessor(c_layout, get_arg_val<uint32_t>(3));

    for (uint32_t tile = 0; tile < tiles; ++tile) {
        read_tile(a, tile, 0);
        read_tile(b, tile, 1);
        read_tile(c, tile, 2);
    }
}
