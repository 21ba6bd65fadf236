# Arguments whose change no probe shows in the outputs, on the three smallest recorded variations of each op.
- reason: Only the tensor's shape and dtype are read.
  ops:
    _adaptive_avg_pool2d_backward: [self]
    adaptive_max_pool2d_backward: [self]
    avg_pool2d_backward: [self]
    copy: [self]
    fill: [self]
    full_like: [self]
    max_pool2d_with_indices_backward: [self]
    max_pool3d_with_indices_backward: [self]
    native_layer_norm_backward: [bias]
    new_full: [self]
    new_ones: [self]
    new_zeros: [self]
    nll_loss2d_backward: [self]
    nll_loss_backward: [self]
    ones_like: [self]
    reflection_pad2d_backward: [self]
    replication_pad2d_backward: [self]
    zero: [self]
    zeros_like: [self]
- reason: It chooses an algorithm, makes a promise or concerns the gradient, and changes no value.
  ops:
    _cdist_forward: [compute_mode]
    _embedding_bag: [scale_grad_by_freq]
    _index_put_impl: [unsafe]
    _native_multi_head_attention: [mask_type]
    _scaled_dot_product_flash_attention: [return_debug_mask]
    _scaled_dot_product_flash_attention_for_cpu_backward: [dropout_p]
    embedding: [padding_idx, scale_grad_by_freq]
    isin: [assume_unique]
    leaky_relu_backward: [self_is_result]
    topk: [sorted]
- reason: It moves only the running statistics, where there are any. Reading the arguments back shows those.
  ops:
    _native_batch_norm_legit: [momentum]
    _native_batch_norm_legit_no_training: [momentum]
    cudnn_batch_norm: [exponential_average_factor]
    native_batch_norm: [momentum]
- reason: The gradient takes what the forward pass saved in its place.
  ops:
    cudnn_batch_norm_backward: [epsilon, running_mean, running_var]
    max_pool2d_with_indices_backward: [ceil_mode, kernel_size]
    max_pool3d_with_indices_backward: [ceil_mode, dilation, kernel_size, padding, stride]
    native_batch_norm_backward: [eps, running_mean, running_var]
- reason: With these variations' sizes, each value that torch takes describes the same call.
  ops:
    avg_pool2d: [ceil_mode]
    avg_pool2d_backward: [ceil_mode]
    cat: [dim]
    convolution: [output_padding]
    convolution_backward: [dilation, stride]
    max_pool2d: [ceil_mode]
    max_pool3d_with_indices: [ceil_mode]
    select_backward: [dim]
    slice_scatter: [dim, end]
    upsample_bilinear2d: [scales_h, scales_w]
    upsample_bilinear2d_backward: [scales_h, scales_w]
    upsample_nearest1d: [scales]
    upsample_nearest2d: [scales_h, scales_w]
    upsample_nearest2d_backward: [scales_h, scales_w]
- reason: The change is smaller than one rounding of bfloat16, whatever the values.
  ops:
    gelu_backward: [approximate]
    std: [unbiased]
    var: [unbiased]
